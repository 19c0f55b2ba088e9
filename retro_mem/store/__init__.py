"""Documents, conversations and their indexes in one folder, changed by one commit at a time. It needs no model."""

from retro_mem.store.store import DocumentInfo, Entry, Snapshot, Store, digest

__all__ = ["DocumentInfo", "Entry", "Snapshot", "Store", "digest"]
