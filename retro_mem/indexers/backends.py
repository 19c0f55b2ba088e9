"""Back ends by name: "tree", "exact" or "faiss:FACTORY"."""

from typing import Any

from retro_mem.errors import InvalidInput
from retro_mem.indexers.base import Index
from retro_mem.indexers.exact import ExactIndex
from retro_mem.indexers.faiss import FaissIndex
from retro_mem.indexers.tree.index import TreeIndex


def make_index(backend: str, dim: int, metric: str = "ip", **options: Any) -> Index:
    kind, _, factory = str(backend).partition(":")
    if kind == "faiss" and factory:
        return FaissIndex(dim, metric, factory=factory)
    if backend not in ("tree", "exact"):
        raise InvalidInput(f"Unknown index {backend!r}. Use tree, exact or faiss:FACTORY, as in faiss:HNSW32,SQ8.")
    return TreeIndex(dim, metric, **options) if backend == "tree" else ExactIndex(dim, metric)
