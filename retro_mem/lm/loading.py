"""Loads a model and its tokenizer, and picks the device, dtype and window."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

import retro_mem.nn  # noqa: F401  (so that the Auto classes know our own model)
from retro_mem.errors import InvalidInput, ModelError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_WINDOW = 2048
MIN_WINDOW = 256
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any
    name: str
    revision: str | None


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # torch raises a different type for each kind of missing device
        raise InvalidInput(f"Cannot use the device {str(device)!r}: {_first_line(error)}") from error
    return torch.device(device)


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware computes in it. Emulated, it is several times slower than float32."""
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        if name not in _DTYPES:
            raise InvalidInput(f"Unknown dtype {name!r}. Use one of {', '.join(_DTYPES)}.")
        return _DTYPES[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def context_tokens(config: Any) -> int | None:
    """How many positions the model has, if it has a limit."""
    config = config.get_text_config(decoder=True)
    context = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length it switches to another table for every position
        context = rope.get("original_max_position_embeddings", context)
    return context


def choose_window(window: int | None, config: Any) -> int:
    context = context_tokens(config) or DEFAULT_WINDOW
    if window is None:
        return int(min(DEFAULT_WINDOW, context))
    if not isinstance(window, int) or not MIN_WINDOW <= window <= context:
        raise InvalidInput(f"The window must be from {MIN_WINDOW} to this model's {context} tokens, not {window!r}.")
    return window


def canonical_name(name: str | os.PathLike[str]) -> str:
    """A hub name as it is, and a folder as an absolute path, so that a store finds it from anywhere."""
    return str(Path(name).resolve()) if os.path.isdir(name) else os.fspath(name)


def load_model(model: Any, revision: str | None, device: Any, dtype: Any) -> Any:
    """`model` is a hub name, a folder, or a loaded model, which is left where and as it is."""
    if isinstance(model, str | os.PathLike):
        name, device = canonical_name(model), choose_device(device)
        return pretrained(AutoModelForCausalLM, name, revision, dtype=choose_dtype(dtype, device)).to(device)
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise InvalidInput(
            f"A model is a name, a folder or a loaded causal language model, not {type(model).__name__}."
        )
    if device is not None or dtype is not None:
        raise InvalidInput("A loaded model keeps its own device and dtype. Move it with model.to(), or pass its name.")
    return model


def load(model: Any, tokenizer: Any, revision: str | None, device: Any, dtype: Any) -> Loaded:
    """With its tokenizer."""
    model = load_model(model, revision, device, dtype)
    name = canonical_name(str(model.name_or_path))
    if not name and tokenizer is None:
        raise ModelError("This model was not loaded from a name or a folder, so pass its tokenizer too.")
    if tokenizer is None:
        tokenizer = pretrained(AutoTokenizer, name, revision)
    return Loaded(model, tokenizer, name or f"an unnamed {type(model).__name__}", revision or _cached_revision(name))


def pretrained(auto: Any, name: str, revision: str | None, **options: Any) -> Any:
    """From the local cache if it is there, so that nothing waits on a network."""
    options.update(revision=revision or "main", trust_remote_code=False)
    with suppress(Exception), no_progress_bars():
        return auto.from_pretrained(name, local_files_only=True, **options)
    try:
        return auto.from_pretrained(name, **options)
    except Exception as error:
        raise ModelError(f"Cannot load the model {name}: {_first_line(error)}") from error


def _cached_revision(name: str) -> str | None:
    with suppress(ValueError):  # not a hub name
        config = try_to_load_from_cache(name, "config.json")
        return Path(config).parent.name if isinstance(config, str) else None
    return None


@contextmanager
def no_progress_bars() -> Iterator[None]:
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
