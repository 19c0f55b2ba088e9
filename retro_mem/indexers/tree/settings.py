"""The tree's shape, and the switches of its upkeep."""

from dataclasses import dataclass, fields
from typing import Any

from retro_mem.errors import InvalidInput, require_known_options
from retro_mem.indexers.inputs import as_count
from retro_mem.kernels.simd import LANES


@dataclass(frozen=True)
class TreeSettings:
    leaf_size: int = 128
    """Most keys in a leaf, and most children of the root."""
    branching: int = 32
    """Most children of any other node."""
    insert_beam: int = 4
    code_dim: int | None = None
    """Dimensions kept in the int8 codes. None: all up to 128, and of wider keys those with 80% of the variance."""
    epsilon: float = 0.0
    """The chance that an insert takes its second-best leaf."""
    ema: float = 1.0
    """How far a label moves toward the mean of its node's entries at each update."""
    balance: float = 0.0
    """The step of the bias that steers inserts from full nodes to emptier ones, in units of a node's variance."""
    refile: bool = True
    """After a split, move entries that lie nearer another label: its own, and those of a few other nodes."""
    merge: bool = True
    """Dissolve a node once it is an eighth full. Otherwise only once it is empty."""

    @staticmethod
    def named(settings: dict[str, Any]) -> "TreeSettings":
        require_known_options(settings, [field.name for field in fields(TreeSettings)], "A tree")
        return TreeSettings(**settings)

    def __post_init__(self) -> None:
        if as_count(self.leaf_size, "leaf_size", 1024) % LANES:
            raise InvalidInput(f"leaf_size must be a multiple of {LANES}, not {self.leaf_size}.")
        if as_count(self.branching, "branching", self.leaf_size) < 8:
            raise InvalidInput(f"branching must be at least 8, not {self.branching}.")
        as_count(self.insert_beam, "insert_beam", 1024)
        if self.code_dim is not None:
            as_count(self.code_dim, "code_dim", 1 << 14)
        for name in ("epsilon", "ema", "balance"):
            if not 0 <= getattr(self, name) <= 1:
                raise InvalidInput(f"{name} must lie between 0 and 1, not {getattr(self, name)}.")
