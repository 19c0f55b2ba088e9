"""Streams that use every tier: for generating, scoring and chatting."""
