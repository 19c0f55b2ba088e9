"""Continues a prompt with every tier, and says where the text came from."""

from dataclasses import dataclass, field

from retro_mem.errors import InvalidInput
from retro_mem.lm.engine import Engine
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.live.trail import Stretch, Trail
from retro_mem.lm.passages import Passage
from retro_mem.lm.scope import Scope
from retro_mem.lm.writing import OnText, Sampling, Usage, Writer


@dataclass(frozen=True)
class Generation:
    """`text` follows the prompt. `sources` are the passages that the model saw, then other text that it repeated."""

    text: str
    sources: list[Passage]
    stretches: list[Stretch]
    usage: Usage | None = field(default=None, compare=False, repr=False)


def plain_ids(engine: Engine, text: str) -> list[int]:
    """As the tokenizer would give them, with its BOS if it uses one, and no chat template."""
    if not len(ids := engine.encoder.tokens(text).ids):
        raise InvalidInput("The text has nothing that this model's tokenizer keeps.")
    return engine.template.lead + list(ids.tolist())


def generate(
    engine: Engine, scope: Scope, prompt: str, tiers: Tiers, sampling: Sampling, on_text: OnText, progress: bool
) -> Generation:
    trail = Trail()
    stream, writer = (
        LiveStream(engine, scope, tiers, progress, trail),
        Writer(on_text, reply=False, on_token=trail.chose),
    )
    text = writer.write(engine, stream, stream.prepare(ids := plain_ids(engine, prompt)), sampling)
    stretches = trail.stretches(scope.store, text, writer.ends)
    return Generation(text, trail.sources(stretches), stretches, writer.usage(len(ids)))
