"""How long to train, on what lengths, and how fast."""

from dataclasses import dataclass

from retro_mem.errors import InvalidInput
from retro_mem.indexers.inputs import as_count


@dataclass(frozen=True)
class Plan:
    """The steps are shared equally among the lengths, in their order. `batch_size` is for each device."""

    steps: int = 1000
    lengths: tuple[int, ...] = (128, 256)
    batch_size: int = 16
    learning_rate: float = 3e-3
    seed: int = 0

    def __post_init__(self) -> None:
        as_count(self.steps, "steps", 1 << 31)
        as_count(self.batch_size, "batch_size", 1 << 16)
        if not self.lengths or min(as_count(length, "A length", 1 << 20) for length in self.lengths) < 8:
            raise InvalidInput("Give one length or more, each of at least 8 tokens.")
        if not 0 < self.learning_rate < 10:
            raise InvalidInput(f"learning_rate must lie between 0 and 10, not {self.learning_rate!r}.")
        if not (isinstance(self.seed, int) and 0 <= self.seed < 1 << 32):
            raise InvalidInput(f"seed must be a whole number from 0 to 2^32 - 1, not {self.seed!r}.")

    def length_at(self, step: int) -> int:
        return self.lengths[step * len(self.lengths) // self.steps]
