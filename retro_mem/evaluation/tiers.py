"""Perplexity by position, with each tier on and off."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np
from torch import Tensor

from retro_mem.errors import InvalidInput
from retro_mem.evaluation.inputs import listed
from retro_mem.evaluation.peak import Peak
from retro_mem.evaluation.questions import digest_of
from retro_mem.evaluation.workspace import Workspace
from retro_mem.kernels.jit import Array
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.live.scoring import losses
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.loading import context_tokens
from retro_mem.lm.scope import Scope
from retro_mem.lm.stream import Stream
from retro_mem.progress import progress_bar

VARIANTS = "window", "state", "recall", "knn", "all", "full"
_TIERS = "state", "recall", "knn"
_STRETCHES, _SCORED_AT_ONCE = 16, 256


def parse_variants(variants: str | Sequence[str]) -> list[str]:
    for name in (names := listed(variants)):
        if name not in VARIANTS and not set(name.split("+")) <= set(_TIERS):
            raise InvalidInput(f"There is no method {name!r}. Use {', '.join(VARIANTS)}, or tiers joined by +.")
    return names


def score_variants(
    work: Workspace, scope: Scope, ids: list[int], variants: Sequence[str], tiers: Tiers
) -> dict[str, dict[str, Any]]:
    """Full attention is left out where the text does not fit. An interrupt loses only the variant under way."""
    engine, journal, results = work.engine, work.journal("perplexity"), {}
    held = scope.store.read(lambda snapshot: [record.digest for record in snapshot.contents.records()])
    for variant in variants:
        if variant == "full" and len(ids) - 1 > (context_tokens(engine.model.config) or len(ids)):
            continue
        key = digest_of((variant, ids, astuple(tiers), held))
        if journal.get(key) is None:
            on = _TIERS if variant == "all" else variant.split("+")
            chosen = replace(tiers, state="state" in on, recall="recall" in on, knn="knn" in on)
            parts = (
                full_losses(engine, ids)
                if variant == "full"
                else losses(LiveStream(engine, scope, chosen, work.progress), row(ids))
            )
            start = time.perf_counter()
            with Peak(engine.bridge.device) as peak:
                found = _gathered(parts, variant, len(ids) - 1, work.progress)
                journal.put(key, {**by_position(found), "seconds": time.perf_counter() - start, **peak.so_far()})
        results[variant] = journal.get(key)
    return results


def full_losses(engine: Engine, ids: list[int]) -> Iterator[Tensor]:
    stream = Stream(engine.bridge, len(ids))
    for start in range(0, len(ids) - 1, _SCORED_AT_ONCE):
        yield from losses(stream, row(ids[start : start + _SCORED_AT_ONCE + 1]))


def by_position(found: Array) -> dict[str, Any]:
    """The summed loss of equal stretches, from that of each token but the first."""
    stretches = np.array_split(np.arange(len(found)), min(_STRETCHES, len(found)))
    return {"stretches": [[int(at[0]) + 1, int(at[-1]) + 2, float(found[at].sum(dtype=float))] for at in stretches]}


def _gathered(parts: Iterable[Tensor], title: str, tokens: int, progress: bool) -> Array:
    found = []
    with progress_bar(title, tokens, progress) as advance:
        for part in parts:
            found.append(part.cpu().numpy())
            advance(len(part))
    return np.concatenate(found)
