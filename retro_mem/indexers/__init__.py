"""Nearest-neighbor indexes behind one contract, and the lexical index."""

from retro_mem.indexers.base import Index, Neighbors, Tuning
from retro_mem.indexers.exact import ExactIndex
from retro_mem.indexers.tree.index import TreeIndex

__all__ = ["ExactIndex", "Index", "Neighbors", "TreeIndex", "Tuning"]
