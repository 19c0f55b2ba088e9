"""What a store says about itself: its format, in a file, and its model, in the catalog."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retro_mem.errors import StoreError
from retro_mem.storage.creating import create, is_vacant
from retro_mem.storage.database import Database
from retro_mem.storage.files import damaged, remove_file, replace_file, require_size
from retro_mem.storage.table import Table

FORMAT = 3
MARKER = "manifest.json"
_KEY, _PROJECTION_FILE = b"manifest", "projection.bin"
_FIELDS = {"kind": "retro-mem store", "format": FORMAT}


def require_known_format(folder: Path, found: int) -> None:
    if found > FORMAT:
        raise StoreError(f"{folder} has format {found}, and this release reads up to {FORMAT}. Upgrade retro-mem.")


def is_store(folder: Path) -> bool:
    return (folder / MARKER).is_file() and any(folder.glob("catalog*.lmdb"))


def read_marker(folder: Path) -> dict[str, Any]:
    """Raises unless the folder is a store that this release can open."""
    if is_vacant(folder):
        raise StoreError(f"There is no store at {folder}. Check the path, or make one with `retro-mem add`.")
    try:
        fields: dict[str, Any] = json.loads((folder / MARKER).read_bytes())
        if fields["kind"] != _FIELDS["kind"]:
            raise ValueError(fields["kind"])
        require_known_format(folder, fields["format"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise StoreError(
            f"{folder} is not a store: it has no valid {MARKER}. Name a store, or a new or empty folder."
        ) from error
    return fields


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

    def is_same(self, other: "ModelRecord") -> bool:
        ours, theirs = self.fingerprint, other.fingerprint
        return ours.same_weights(theirs) and ours.tokenizer == theirs.tokenizer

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
    """The projection takes a final hidden state to its kNN-LM key. A store without one keeps no such keys.

    Formats 1 and 2 have the model and the profile in the marker, and the projection in a file.
    """

    model: ModelRecord
    profile: Profile
    projection: NDArray[np.float32] | None = field(compare=False)

    @property
    def key_dim(self) -> int:
        return 0 if self.projection is None else int(self.projection.shape[1])

    @property
    def shard_width(self) -> int:
        """The values in one token's row of a shard's keys."""
        return len(self.profile.key_heads) * self.model.head_dim + self.key_dim

    def keeps_keys_like(self, other: "Manifest") -> bool:
        """Whether the other store's keys and cache would serve in this one."""
        same_projection = self.projection is None or np.array_equal(self.projection, other.projection)  # type: ignore[arg-type]
        return self.model.is_same(other.model) and self.profile.key_heads == other.profile.key_heads and same_projection

    def create(self, folder: Path) -> None:
        create(folder, MARKER, _FIELDS, self._put)

    @staticmethod
    def read(folder: Path) -> "Manifest":
        read_marker(folder)
        with closing(Database(folder)) as database:
            return database.read(lambda table: Manifest.of(table, folder))

    @staticmethod
    def stamp(table: Table) -> bytes | None:
        """What changes when the manifest does."""
        return table.get(_KEY)

    @staticmethod
    def of(table: Table, folder: Path) -> "Manifest":
        try:
            fields = table.get_json(_KEY) or read_marker(folder)
            model = ModelRecord(**{**fields["model"], "fingerprint": Fingerprint(**fields["model"]["fingerprint"])})
            raw, projection = table.get_large("projection"), None
            if shape := fields.get("projection_shape"):
                if not raw:
                    require_size(folder / _PROJECTION_FILE, 4 * shape[0] * shape[1])
                    raw = bytearray((folder / _PROJECTION_FILE).read_bytes())
                projection = np.frombuffer(raw, "<f4").reshape(shape)
            return Manifest(model, Profile.from_json(fields["profile"]), projection)
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(folder, "its catalog has no valid record of its model") from error

    def upgrade(self, table: Table, folder: Path) -> None:
        """Within a commit, marks the store as this release's, since an earlier one would misread the change."""
        if table.get(_KEY) is None:
            replace_file(folder / MARKER, json.dumps(read_marker(folder) | _FIELDS).encode())
            self._put(table)

    @staticmethod
    def sweep(table: Table, folder: Path) -> None:
        """Removes what an upgrade has moved to the catalog. The caller must keep writers out."""
        if table.get(_KEY) is not None and read_marker(folder) != _FIELDS:
            remove_file(folder / _PROJECTION_FILE)
            replace_file(folder / MARKER, json.dumps(_FIELDS).encode())

    def _put(self, table: Table) -> None:
        fields = {"model": asdict(self.model), "profile": asdict(self.profile)}
        if self.projection is not None:
            table.put_large("projection", self.projection.astype("<f4").tobytes())
        table.put_json(_KEY, fields | {"projection_shape": None if self.projection is None else self.projection.shape})
