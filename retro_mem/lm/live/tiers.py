"""Which parts of the memory a live stream uses."""

import math
from dataclasses import dataclass, fields
from typing import Any

from retro_mem.errors import InvalidInput, require_known_options
from retro_mem.indexers.inputs import as_count


@dataclass(frozen=True)
class Tiers:
    state: bool = True
    recall: bool = True
    knn: bool = True
    knn_weight: float | None = None
    """λ, the share of the probability that neighbors get. None: fitted for each token."""
    knn_temperature: float | None = None
    """A neighbor counts exp(cosine / this). None: fitted."""
    k: int = 64
    """Neighbors for each token, from the store and again from the stream's own past."""

    @staticmethod
    def named(options: dict[str, Any]) -> "Tiers":
        require_known_options(options, [field.name for field in fields(Tiers)], "The memory")
        return Tiers(**options)

    def __post_init__(self) -> None:
        as_count(self.k, "k", 4096)
        for name in ("state", "recall", "knn"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidInput(f"{name} must be True or False, not {getattr(self, name)!r}.")
        weight, temperature = self.knn_weight, self.knn_temperature
        if weight is not None and not (isinstance(weight, int | float) and 0 <= weight < 1):
            raise InvalidInput(f"knn_weight must be at least 0 and under 1, not {weight!r}.")
        if temperature is not None and not (isinstance(temperature, int | float) and 1e-6 <= temperature < math.inf):
            raise InvalidInput(f"knn_temperature must be at least 1e-6, not {temperature!r}.")
