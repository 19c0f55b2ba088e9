"""In-context memories. Each regresses values on keys as they come, and answers queries from its fit so far."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from retro_mem.errors import InvalidInput, require_known_options
from retro_mem.nn.rules.atlas import Atlas
from retro_mem.nn.rules.base import Gates, Rule, State
from retro_mem.nn.rules.delta import DeltaRule
from retro_mem.nn.rules.linear import LinearAttention
from retro_mem.nn.rules.mesa import Mesa
from retro_mem.nn.rules.titans import Titans

__all__ = ["RULES", "Gates", "Rule", "State", "make_rule"]

RULES: dict[str, Callable[..., Rule]] = {
    "linear": LinearAttention,
    "delta": DeltaRule,
    "gated-delta": partial(DeltaRule, decay=True),
    "mesa": Mesa,
    "titans": Titans,
    "atlas": Atlas,
}


def make_rule(name: str, heads: int, dim: int, /, **options: Any) -> Rule:
    if name not in RULES:
        raise InvalidInput(f"There is no rule {name!r}. Use one of {', '.join(RULES)}.")
    require_known_options(options, list(inspect.signature(RULES[name]).parameters)[2:], f"The rule {name}")
    return RULES[name](heads, dim, **options)
