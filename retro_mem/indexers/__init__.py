"""Nearest-neighbor indexes behind one contract, and the lexical index."""

from retro_mem.indexers.base import Index, Neighbors, Tuning
from retro_mem.indexers.exact import ExactIndex
from retro_mem.indexers.faiss import FaissIndex
from retro_mem.indexers.tree.index import TreeIndex
from retro_mem.indexers.tree.settings import TreeSettings

__all__ = ["ExactIndex", "FaissIndex", "Index", "Neighbors", "TreeIndex", "TreeSettings", "Tuning"]
