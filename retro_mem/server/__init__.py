"""A memory behind an OpenAI-compatible HTTP API."""
