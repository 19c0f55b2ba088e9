"""A memory layer whose keys are found by beam search down a tree, in O(k · b · log N)."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize, pad

from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count
from retro_mem.indexers.tree.moving import MovingTree
from retro_mem.kernels.jit import Array
from retro_mem.nn.slots import MOST_SLOTS, SlotMemory

_CLUSTER_SIZES = 1, 64, 1024, 16_384, 262_144  # keys start in nested clusters, as the tree will hold them
_INSERTED_FOUND, _INSERTED_NARROWING = 4, 3
_LARGEST_PUSH = 4  # times `balance`, in one refresh


class TreeMemoryLayer(SlotMemory):
    """Keys and values learn by gradient, and the tree's labels follow their keys by `ema`.

    Every `refresh_every` training calls, the keys that were used are coded and filed anew, and each gets a bias lower
    by `balance` for each usual load that it bore. The bias steers which slots are picked, never their weights
    (Wang et al. 2024). The search keeps `beam` nodes of each level, and runs on the CPU.
    """

    def __init__(
        self,
        dim: int,
        slots: int,
        k: int = 16,
        heads: int = 4,
        key_dim: int = 32,
        sparse: bool = True,
        *,
        beam: int | None = None,
        balance: float = 0.0005,
        ema: float = 0.5,
        refresh_every: int = 16,
    ) -> None:
        super().__init__(dim, slots, k, heads, key_dim, sparse)
        if not (0 <= balance <= 1 and 0 < ema <= 1):
            raise InvalidInput(f"balance must lie in [0, 1] and ema in (0, 1], not {balance!r} and {ema!r}.")
        self.beam = max(4, k // 2) if beam is None else as_count(beam, "beam", 4096)
        self.balance, self.ema, self.refresh_every = balance, ema, as_count(refresh_every, "refresh_every", 1 << 31)
        self.keys = nn.Parameter(torch.empty(slots, key_dim))
        self.log_sharpness = nn.Parameter(torch.empty(()))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.values, std=self.dim**-0.5)
        nn.init.constant_(self.log_sharpness, math.log(16))
        sizes = [size for size in _CLUSTER_SIZES if 4 * size <= self.slots or size == 1]
        self.keys.zero_()
        for size in sizes:
            centres = torch.randn(-(-len(self.keys) // size), self.key_dim, device=self.keys.device)
            self.keys.add_(centres.repeat_interleave(size, dim=0)[: len(self.keys)], alpha=len(sizes) ** -0.5)
        self._own_slots = self.slots  # those that were not inserted
        self._trees: list[MovingTree] | None = None
        self._loads, self._calls = np.zeros(self.slots, np.int32), 0

    @property
    def trees(self) -> list[MovingTree]:
        """Of the layer's own slots, built when first needed; then of any inserted, which so divert no old query."""
        if self._trees is None:
            self._trees = [MovingTree.grown(self._points(slice(self._own_slots)), self.ema)]
        return self._trees

    @torch.no_grad()
    def insert(self, keys: Tensor, values: Tensor) -> None:
        """Adds slots so that each input of keys [N, dim] gives about that output of values [N, dim], from now on.

        When the tables have no rows to spare they are replaced by larger ones, so make any optimizer afresh.
        """
        if keys.shape != values.shape or keys.shape[-1:] != (self.dim,):
            raise InvalidInput(
                f"Keys and values must be [N, {self.dim}], not {list(keys.shape)} and {list(values.shape)}."
            )
        if not (keys.isfinite().all() and values.isfinite().all()):
            raise InvalidInput("The keys or values hold NaN or infinity.")
        queries = self._queries(keys.to(self.values), learning=False).flatten(0, 1)
        new = slice(self.slots, as_count(self.slots + len(queries), "The number of slots", MOST_SLOTS))
        if len(self.trees) == 1 and len(queries):
            self.trees.append(MovingTree(self.key_dim, self.ema))
        if new.stop > len(self.keys):
            self._resize(max(new.stop, len(self.keys) * 9 // 8))
        self.keys[new] = normalize(queries, dim=1) * self.key_dim**0.5
        self.values[new] = values.to(self.values).reshape(-1, self.dim).repeat_interleave(self.heads, 0) / self.heads
        self.trees[-1].add(self._points(new))
        self.slots = new.stop

    def refresh(self) -> None:
        """Brings the tree up to date with the keys that training has used. It is called when it is due."""
        if self._calls:
            # Other processes move keys of which this one knows nothing.
            shared = distributed.is_available() and distributed.is_initialized()
            used = np.arange(self.slots) if shared else np.flatnonzero(self._loads)
            pushes = np.minimum(self._loads[used] / max(1, self._loads.sum() / self.slots), _LARGEST_PUSH)
            own = used < self._own_slots
            for tree, some, first in zip(self.trees, (own, ~own), (0, self._own_slots), strict=False):
                tree.move(used[some] - first, self._points(torch.from_numpy(used[some])), -self.balance * pushes[some])
            self._loads[used], self._calls = 0, 0

    def _best(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        if getattr(self, "_is_replica", False):
            raise InvalidInput("DataParallel would lose the tree's upkeep. Use one GPU, or `accelerate launch`.")
        if self._calls >= (self.refresh_every if self.training else 1):
            self.refresh()
        queries = normalize(queries, dim=-1)
        points = queries.detach().flatten(0, 1).float().nan_to_num().cpu().numpy()
        found = self.trees[0].nearest(points, self.k, self.beam)
        if len(self.trees) > 1:
            more = self.trees[1].nearest(points, min(self.k, _INSERTED_FOUND), self.beam)
            found = np.concatenate([found, np.where(more < 0, more, more + self._own_slots)], axis=1)
        if self.training and torch.is_grad_enabled():
            np.add.at(self._loads, found[found >= 0], np.int32(1))
            self._calls += 1
        slots = torch.from_numpy(found).to(queries.device).view(*queries.shape[:2], found.shape[1])
        keys = embedding(slots.clamp(min=0), self.keys, sparse=self.sparse)
        cosines = (keys * queries[:, :, None]).sum(-1) / keys.norm(dim=-1).clamp(min=1e-6)
        if len(self.trees) > 1:  # an inserted slot answers only queries close to its own
            cosines = torch.where(slots < self._own_slots, cosines, 1 - _INSERTED_NARROWING * (1 - cosines))
        # The leaves in the beam can hold fewer than k keys. A place with none gets no weight.
        return (self.log_sharpness.exp() * cosines).masked_fill(slots < 0, -torch.inf), slots.clamp(min=0)

    def _points(self, rows: slice | Tensor) -> Array:
        return normalize(self.keys.detach()[rows].float().nan_to_num(), dim=1).cpu().numpy()

    def _resize(self, rows: int) -> None:
        for name in "keys", "values":
            table = getattr(self, name)
            setattr(self, name, nn.Parameter(pad(table.detach(), (0, 0, 0, rows - len(table))), table.requires_grad))
        self._loads = np.pad(self._loads[:rows], (0, max(0, rows - len(self._loads))))

    def get_extra_state(self) -> Tensor:
        """The trees are saved too: others would lead a query to other slots than those that it has trained."""
        if self.keys.is_meta:
            return torch.empty(0, dtype=torch.int32)
        used = np.flatnonzero(self._loads)
        parts: list[Array] = [used, self._loads[used], *(tree.to_words() for tree in self.trees)]
        words = [np.array([self._calls, len(parts), *map(len, parts)]), *parts]
        return torch.from_numpy(np.concatenate(words, dtype=np.int32, casting="unsafe"))

    def set_extra_state(self, state: Tensor) -> None:
        words = state.detach().cpu().numpy()
        calls, count = words[:2].tolist()
        used, loads, *saved = np.split(words[2 + count :], np.cumsum(words[2 : 1 + count]))
        self._trees = [MovingTree.from_words(self.key_dim, self.ema, part) for part in saved]
        self._own_slots, self.slots = len(self._trees[0]), sum(map(len, self._trees))
        self._loads, self._calls = np.zeros(len(self.keys), np.int32), calls
        self._loads[used] = loads

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **options: Any) -> None:
        """One that has had inserts has longer tables."""
        if (keys := state_dict.get(f"{prefix}keys")) is not None and len(keys) != len(self.keys):
            self._resize(len(keys))
        super()._load_from_state_dict(state_dict, prefix, *args, **options)
