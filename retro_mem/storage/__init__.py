"""The LMDB catalog, memory-mapped files, and their commit and recovery."""
