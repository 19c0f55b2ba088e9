"""What a store says about itself. Only its format number ever changes."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.errors import StoreError
from retro_mem.storage.files import durable, require_size, sync_folder

FORMAT = 2
_NAME, _PROJECTION = "manifest.json", "projection.bin"
_KIND = "retro-mem store"


def require_known_format(folder: Path, found: int) -> None:
    if found > FORMAT:
        raise StoreError(f"{folder} has format {found}, and this release reads up to {FORMAT}. Upgrade retro-mem.")


@dataclass(frozen=True)
class Fingerprint:
    """Identifies weights and a tokenizer, whatever their dtype or device."""

    signs: str
    magnitudes: list[float]
    tokenizer: str

    def same_weights(self, other: "Fingerprint") -> bool:
        return (
            self.signs == other.signs
            and len(self.magnitudes) == len(other.magnitudes)
            # bf16 moves a value by at most 0.4%.
            and all(
                abs(a - b) <= 0.01 * max(a, b) + 1e-7 for a, b in zip(self.magnitudes, other.magnitudes, strict=True)
            )
        )


@dataclass(frozen=True)
class ModelRecord:
    """The model that a store belongs to. `layers` counts those with attention."""

    name: str
    revision: str | None
    layers: int
    kv_heads: int
    head_dim: int
    fingerprint: Fingerprint

    @property
    def channels(self) -> int:
        """The number of values in one token's keys and values."""
        return self.layers * 2 * self.kv_heads * self.head_dim

    def __str__(self) -> str:
        return f"{self.name} (weights {self.fingerprint.signs[:8]}, tokenizer {self.fingerprint.tokenizer[:8]})"


@dataclass(frozen=True)
class Head:
    """A retrieval head: a query head, and the key head that it reads. All count from 0, among attention layers.

    `weight` is how often the head found the right block, over its best key's usual lead.
    """

    layer: int
    query: int
    key: int
    weight: float


@dataclass(frozen=True)
class Profile:
    """What calibration found for a model: its retrieval heads, best first."""

    heads: tuple[Head, ...]

    @property
    def key_heads(self) -> list[tuple[int, int]]:
        """(layer, key head) of each index that a store keeps."""
        return sorted({(head.layer, head.key) for head in self.heads})

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Profile":
        return Profile(tuple(Head(**head) for head in fields["heads"]))


@dataclass(frozen=True)
class Manifest:
    """The projection takes a final hidden state to its kNN-LM key. A store without one keeps no such keys."""

    model: ModelRecord
    profile: Profile
    projection_shape: tuple[int, ...] | None
    format: int = FORMAT

    @property
    def key_dim(self) -> int:
        return self.projection_shape[1] if self.projection_shape else 0

    def write(self, folder: Path, projection: NDArray[np.float32] | None) -> None:
        if projection is not None:
            with durable(folder / _PROJECTION) as file:
                file.write(projection.astype("<f4").tobytes())
        self._write(folder / _NAME)

    def read_projection(self, folder: Path) -> NDArray[np.float32] | None:
        if self.projection_shape is None:
            return None
        require_size(folder / _PROJECTION, 4 * self.projection_shape[0] * self.key_dim)
        return np.fromfile(folder / _PROJECTION, "<f4").reshape(self.projection_shape)

    def upgraded(self, folder: Path) -> "Manifest":
        """Marks the store as this release's, before a change that an earlier one would misread. Keep writers out."""
        if self.format == FORMAT:
            return self
        latest, draft = replace(self, format=FORMAT), folder / f"{_NAME}.new"
        draft.unlink(missing_ok=True)
        latest._write(draft)
        os.replace(draft, folder / _NAME)
        sync_folder(folder)
        return latest

    @staticmethod
    def remove(folder: Path) -> None:
        for name in (_NAME, _PROJECTION):
            (folder / name).unlink(missing_ok=True)

    def _write(self, path: Path) -> None:
        with durable(path) as file:
            file.write(json.dumps({"kind": _KIND, **asdict(self)}).encode())

    @staticmethod
    def read(folder: Path) -> "Manifest":
        if not folder.exists():
            raise StoreError(f"There is no store at {folder}. Check the path, or make one with `retro-mem add`.")
        try:
            fields = json.loads((folder / _NAME).read_bytes())
            if fields["kind"] != _KIND:
                raise ValueError(fields["kind"])
            require_known_format(folder, fields["format"])
            model = ModelRecord(**{**fields["model"], "fingerprint": Fingerprint(**fields["model"]["fingerprint"])})
            shape = fields.get("projection_shape")
            return Manifest(model, Profile.from_json(fields["profile"]), shape and tuple(shape), fields["format"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise StoreError(
                f"{folder} is not a store: it has no valid {_NAME}. Name a store, or a new or empty folder."
            ) from error
