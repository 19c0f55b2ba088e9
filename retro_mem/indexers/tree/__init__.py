"""The tree index."""
