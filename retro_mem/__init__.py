"""A memory for Hugging Face language models that outlasts their context and their process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from retro_mem.errors import (
    InvalidInput,
    ModelError,
    ModelMismatch,
    NoSpace,
    RetroMemError,
    StoreError,
    UnknownDocument,
)

if TYPE_CHECKING:
    from retro_mem.corpus.documents import Document, read_file
    from retro_mem.corpus.tables import read_dataset
    from retro_mem.lm.answering import Answer
    from retro_mem.lm.live.chat import Chat
    from retro_mem.lm.live.generating import Generation
    from retro_mem.lm.live.trail import Stretch
    from retro_mem.lm.passages import Passage
    from retro_mem.memory import Memory
    from retro_mem.store import Added, Failed
    from retro_mem.store.verifying import Damage

__version__ = "0.4.0"

# Imported on first use, so that `retro-mem --help` and the indexes do not wait for torch.
_LAZY = {
    "Added": "store",
    "Damage": "store.verifying",
    "Failed": "store",
    "read_dataset": "corpus.tables",
    "Answer": "lm.answering",
    "Chat": "lm.live.chat",
    "Document": "corpus.documents",
    "Generation": "lm.live.generating",
    "Memory": "memory",
    "Passage": "lm.passages",
    "Stretch": "lm.live.trail",
    "read_file": "corpus.documents",
}

__all__ = [
    "Added",
    "Answer",
    "Chat",
    "Damage",
    "Document",
    "Failed",
    "Generation",
    "InvalidInput",
    "Memory",
    "ModelError",
    "ModelMismatch",
    "NoSpace",
    "Passage",
    "RetroMemError",
    "StoreError",
    "Stretch",
    "UnknownDocument",
    "read_dataset",
    "read_file",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'retro_mem' has no attribute {name!r}")
    return getattr(import_module(f"retro_mem.{_LAZY[name]}"), name)
