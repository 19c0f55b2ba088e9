"""The tree and its peers behind one face: `build(keys)`, then `searcher(beam, rescored)` for a function of queries."""

import faiss
import numpy as np
import torch

from retro_mem.indexers import TreeIndex
from retro_mem.indexers.tuning import Effort

K = 32


def use_threads(threads):
    torch.set_num_threads(threads)
    faiss.omp_set_num_threads(threads)


def set_effort(index, beam, rescored):
    index.leaf_sizes()  # indexes whatever is waiting, which may retune
    index._effort, index._since.tuned_keys = Effort(beam, rescored), len(index)
    index._efforts.clear()


class Tree:
    """Its build includes tuning itself on the sample, and its searches go through the public `search`."""

    name, rescorings = "TreeIndex", None

    def __init__(self, metric, sample):
        self.index, self._sample = TreeIndex(sample.shape[1], metric), sample

    def build(self, keys):
        self.index.tune(self._sample, K, 0.9)
        self.index.add(keys)
        self.rescorings, self.widest = [self.index._effort.rescored], self.index._widest

    def searcher(self, beam, rescored):
        set_effort(self.index, beam, rescored)
        return lambda queries: self.index.search(queries, K).ids


class Faiss:
    def __init__(self, factory, dim, metric):
        self.name, self.index = f"FAISS {factory}", faiss.index_factory(dim, factory, metric)
        self._lists = faiss.try_extract_index_ivf(self.index)
        self.rescorings = [1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24] if hasattr(self.index, "k_factor") else [1]
        self.widest = self._lists.nlist // 4 if self._lists else 1024

    def build(self, keys):
        count = 50 * (self._lists.nlist if self._lists else 1000)
        self.index.train(keys[np.random.default_rng(0).permutation(len(keys))[:count]])
        self.index.add(keys)

    def searcher(self, beam, rescored):
        faiss.ParameterSpace().set_index_parameter(self.index, "nprobe" if self._lists else "efSearch", beam)
        if hasattr(self.index, "k_factor"):
            self.index.k_factor = rescored
        return lambda queries: self.index.search(queries, K)[1]


class Scann:
    def __init__(self, leaves):
        self.name, self.rescorings, self.widest = (
            f"ScaNN, {leaves} leaves",
            [1.5, 2, 3, 4, 6, 8, 12, 16, 24],
            leaves // 4,
        )
        self._leaves = leaves

    def build(self, keys):
        import scann

        builder = scann.scann_ops_pybind.builder(keys, K, "dot_product").set_n_training_threads(torch.get_num_threads())
        builder = builder.tree(self._leaves, 10, 50 * self._leaves, spherical=True, quantize_centroids=True)
        self.index = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100).build()

    def searcher(self, beam, rescored):
        options, threads = (
            {"leaves_to_search": beam, "pre_reorder_num_neighbors": int(K * rescored)},
            torch.get_num_threads(),
        )
        self.index.set_num_threads(threads)

        def search(queries):
            if len(queries) == 1:
                return self.index.search(queries[0], **options)[0][None]
            if threads == 1:
                return self.index.search_batched(queries, **options)[0]
            return self.index.search_batched_parallel(queries, batch_size=min(256, len(queries) // threads), **options)[
                0
            ]

        return search


def peers(keys, code_dim):
    """Each peer as a function of its number of lists.

    Narrow keys arrive transformed as the tree's are. Wide ones are offered its projection, as FAISS's PCAR. They are
    of unit length, so distance ranks them as the cosine does, and suffers far less from 8-bit codes.
    """
    dim, wide = keys.shape[1], code_dim < keys.shape[1]
    lead, metric = (f"PCAR{code_dim},", faiss.METRIC_L2) if wide else ("", faiss.METRIC_INNER_PRODUCT)
    codes = (
        ["SQ8,Refine(SQ8)", f"PQ{code_dim}x4fs,Refine(SQ8)"]
        if wide
        else ["SQ8", f"PQ{dim // 2}x4fs,RFlat", f"PQ{dim}x4fs,RFlat"]
    )
    factories = [f"{lead}IVF{{}},{code}" for code in [*codes, "RaBitQfs4,RFlat"]] + ["HNSW32,SQ8"]
    if wide:
        factories.append(f"{lead}HNSW32,SQ8,Refine(SQ8)")
    return [lambda lists, factory=factory: Faiss(factory.format(lists), dim, metric) for factory in factories] + [Scann]
