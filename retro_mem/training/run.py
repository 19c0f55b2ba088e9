"""One training run in one folder, from its start or from its last checkpoint."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from retro_mem.errors import InvalidInput
from retro_mem.kernels.jit import Array
from retro_mem.lm.loading import no_progress_bars, pretrained
from retro_mem.lm.tokens import Encoder
from retro_mem.nn import MixedAdamW, RetroMemConfig, RetroMemForCausalLM, TreeMemoryLayer
from retro_mem.nn.slots import SlotMemory
from retro_mem.progress import Advance, progress_bar
from retro_mem.text import require_text
from retro_mem.training.mqar import mqar
from retro_mem.training.plan import Plan
from retro_mem.training.scoring import score
from retro_mem.training.text import held_out_apart, new_tokenizer, window

_RECORD, _CHECKPOINTS = "run.json", "checkpoints"
_TABLE_RATE = 10  # a slot is seldom used, so it learns this much faster
_HELD_OUT_ROWS = 32

Draw = Callable[[int, np.random.Generator], tuple[Array, Array]]

_log = logging.getLogger("retro_mem")


class Examples(torch.utils.data.Dataset[tuple[Array, Array]]):
    """Each depends on its number alone, so a resumed run sees just what an unbroken one would."""

    def __init__(self, draw: Draw, plan: Plan, rows_a_step: int) -> None:
        self._draw, self._plan, self._rows = draw, plan, rows_a_step

    def __len__(self) -> int:
        return self._plan.steps * self._rows

    def __getitem__(self, number: int) -> tuple[Array, Array]:
        return self._draw(self._plan.length_at(number // self._rows), np.random.default_rng([self._plan.seed, number]))


class _Trainer(Trainer):
    def _get_grad_norm(self, *_: Any, **__: Any) -> float:
        """It is only for the log, and torch has none of a sparse gradient."""
        return 0.0


class _Progress(TrainerCallback):
    """It also stops a run whose weights are no longer numbers, before they replace a good checkpoint."""

    def __init__(self, advance: Advance) -> None:
        self._advance, self._shown = advance, 0

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if (control.should_save or control.should_log) and not all(p.isfinite().all() for p in model.parameters()):
            raise InvalidInput(f"Training had diverged by step {state.global_step:,}. Lower the learning rate.")
        self._advance(state.global_step - self._shown)
        self._shown = state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs and state.is_world_process_zero:
            _log.info("Step %s: loss %.3f", f"{state.global_step:,}", float(logs["loss"]))


def train(
    folder: str | os.PathLike[str],
    text: str | None,
    config: RetroMemConfig | None = None,
    plan: Plan | None = None,
    *,
    tokenizer: str | None = None,
    save_every: int = 200,
    device: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """On a text, or with None on associative recall. Saves the model in `folder`, and returns its held-out scores.

    With no `tokenizer` named, one of the config's `vocab_size` is trained on the text.
    """
    if device not in (None, "cpu"):
        raise InvalidInput(f"Training runs on every GPU that is visible, or on the device cpu, not on {device!r}.")
    folder, plan = Path(folder).expanduser(), plan or Plan()
    config = RetroMemConfig.from_dict((config or RetroMemConfig()).to_dict())
    digest = text and hashlib.sha256(text.encode(errors="replace")).hexdigest()
    record = json.loads(json.dumps({**_shape(config), **asdict(plan), "text": digest, "tokenizer": tokenizer}))
    _require_free(folder, record)
    if config.store is not None and max(plan.lengths) <= config.context:
        raise InvalidInput(f"The store learns only past a reset. Give a length above the context of {config.context}.")
    speller, draw, held_out = _task(text, tokenizer, config, plan)
    arguments, start = _arguments(folder / _CHECKPOINTS, plan, save_every, device), time.perf_counter()
    if arguments.n_gpu > 1:
        raise InvalidInput(
            "Several GPUs need `accelerate launch -m retro_mem train ...`. For one, set CUDA_VISIBLE_DEVICES."
        )
    if _is_finished(folder):
        model = pretrained(AutoModelForCausalLM, str(folder), None).to(arguments.device)
    else:
        set_seed(plan.seed)
        model = RetroMemForCausalLM(config)
        if arguments.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _RECORD).write_text(json.dumps(record, indent=1) + "\n")
        _fit(model, speller, draw, plan, arguments, progress)
    sizes = {
        "steps": plan.steps,
        "parameters": model.num_parameters(),
        "seconds": round(time.perf_counter() - start, 1),
    }
    return sizes | score(model.eval(), *held_out)


def _fit(model: RetroMemForCausalLM, tokenizer: Any, draw: Draw, plan: Plan, arguments: Any, progress: bool) -> None:
    """The checkpoints go only once the model has been saved beside them."""
    checkpoints = Path(arguments.output_dir)
    for layer in (part for part in model.modules() if isinstance(part, SlotMemory)):
        layer.sparse = arguments.world_size == 1  # NCCL cannot sum sparse gradients
    examples = Examples(draw, plan, arguments.train_batch_size * arguments.world_size)
    with (
        progress_bar("Training", plan.steps, progress and arguments.should_save, "steps") as advance,
        no_progress_bars(),
    ):
        trainer = _Trainer(
            model,
            arguments,
            _collate,
            examples,
            processing_class=tokenizer,
            callbacks=[_Progress(advance)],
            optimizers=(_optimizer(model, plan), None),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume_from_checkpoint=_last_checkpoint(checkpoints))
        trainer.save_model(str(checkpoints.parent))
    if arguments.should_save:
        shutil.rmtree(checkpoints)


def _task(
    text: str | None, name: str | None, config: RetroMemConfig, plan: Plan
) -> tuple[Any, Draw, tuple[Array, Array]]:
    """The tokenizer, if any, to which it fits the config; how to draw an example; and held-out ids and labels."""
    longest = max(plan.lengths)
    if text is None:
        random, vocab_size = np.random.default_rng([plan.seed, 0, 2]), config.vocab_size
        ids, labels = zip(*(mqar(longest, vocab_size, random) for _ in range(_HELD_OUT_ROWS)), strict=True)
        return None, lambda length, random: mqar(length, vocab_size, random), (np.stack(ids), np.stack(labels))
    require_text(text, "The text")
    tokenizer = new_tokenizer(text, config.vocab_size) if name is None else pretrained(AutoTokenizer, name, None)
    config.vocab_size = len(tokenizer)
    for token in "bos_token_id", "eos_token_id", "pad_token_id":
        setattr(config, token, getattr(tokenizer, token))
    learned, held_out = held_out_apart(Encoder(tokenizer).tokens(text).ids, longest)
    return tokenizer, partial(window, learned), (held_out[None], held_out[None])


def _shape(config: RetroMemConfig) -> dict[str, Any]:
    return {name: value for name, value in config.to_diff_dict().items() if name != "transformers_version"}


def _require_free(folder: Path, record: dict[str, Any]) -> None:
    """A folder must be empty, or hold this very run, or one that never came to a checkpoint."""
    if (folder / _RECORD).is_file():
        try:
            before = dict(json.loads((folder / _RECORD).read_bytes()))
        except (ValueError, TypeError):
            raise InvalidInput(f"{folder / _RECORD} is no record of a run. Give a new folder.") from None
        changed = sorted(name for name in before.keys() | record if before.get(name) != record.get(name))
        if changed and (
            {path.name for path in folder.iterdir()} - {_RECORD, _CHECKPOINTS}
            or _last_checkpoint(folder / _CHECKPOINTS)
        ):
            raise InvalidInput(
                f"{folder} holds a run with another {', '.join(changed)}. Give the same, or a new folder."
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidInput(f"{folder} is not an empty folder, and holds no run to resume. Give a new one.")


def _is_finished(folder: Path) -> bool:
    return (folder / "config.json").exists() and not _last_checkpoint(folder / _CHECKPOINTS)


def _last_checkpoint(folder: Path) -> str | None:
    """The Trainer writes its state last, so a checkpoint that an interrupt cut short has none that can be read."""
    found = {}
    for path in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            found[json.loads(path.read_bytes())["global_step"]] = str(path.parent)
        except ValueError:
            continue
    return found[max(found)] if found else None


def _arguments(folder: Path, plan: Plan, save_every: int, device: str | None) -> Any:
    on_gpu = device != "cpu" and torch.cuda.is_available()
    return TrainingArguments(
        str(folder),
        max_steps=plan.steps,
        per_device_train_batch_size=plan.batch_size,
        lr_scheduler_type="cosine",
        warmup_steps=min(100, plan.steps // 10),
        max_grad_norm=0,  # the optimizer clips
        train_sampling_strategy="sequential",
        save_steps=save_every,
        save_total_limit=2,
        logging_steps=max(1, plan.steps // 20),
        seed=plan.seed,
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        dataloader_pin_memory=on_gpu,
        ddp_find_unused_parameters=True,  # a sequence with no reset leaves the store's unused
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )


def _optimizer(model: RetroMemForCausalLM, plan: Plan) -> MixedAdamW:
    tables = {id(part.values) for part in model.modules() if isinstance(part, SlotMemory)}
    keys = {id(part.keys) for part in model.modules() if isinstance(part, TreeMemoryLayer)}
    matrices = {id(part.weight) for part in model.modules() if isinstance(part, torch.nn.Linear)}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if id(p) in matrices], "weight_decay": 0.1},
        {
            "params": [p for p in model.parameters() if id(p) in tables],
            "lr": _TABLE_RATE * plan.learning_rate,
            "by_row": True,
        },
        {"params": [p for p in model.parameters() if id(p) in keys], "by_row": True},
        {"params": [p for p in model.parameters() if id(p) not in matrices | tables | keys]},
    ]
    return MixedAdamW(groups, plan.learning_rate, max_norm=1.0, weight_decay=0.0, betas=(0.9, 0.98))


def _collate(examples: list[tuple[Array, Array]]) -> dict[str, Any]:
    ids, labels = (torch.from_numpy(np.stack(column)) for column in zip(*examples, strict=True))
    return {"input_ids": ids, "labels": labels, "loss_only": True}
