"""Documents, conversations and their indexes in one folder, changed by one commit at a time. It needs no model."""

from retro_mem.store.entries import Added, DocumentInfo, Entry, Failed, digest
from retro_mem.store.snapshot import Snapshot
from retro_mem.store.store import Store

__all__ = ["Added", "DocumentInfo", "Entry", "Failed", "Snapshot", "Store", "digest"]
