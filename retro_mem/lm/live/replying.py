"""The next reply in a chat that the caller keeps."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from retro_mem.errors import InvalidInput
from retro_mem.lm.answering import Answer
from retro_mem.lm.engine import Engine
from retro_mem.lm.live.question import question_in
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.live.trail import Trail
from retro_mem.lm.scope import Scope
from retro_mem.lm.writing import OnText, Sampling, reply_writer
from retro_mem.text import require_text

Messages = Sequence[Mapping[str, str]]
_ROLES = "system", "user", "assistant"


def reply(
    engine: Engine, scope: Scope, messages: Messages, tiers: Tiers, sampling: Sampling, on_text: OnText, progress: bool
) -> Answer:
    system, turns = _turns(messages)
    template, trail = engine.template, Trail()
    ids = list(template.opening(system))
    for role, text in turns:
        start = len(ids)
        ids += engine.encoder.tokens(text).ids.tolist() + (template.to_reply if role == "user" else template.to_user)
    question = question_in(engine, ids[: len(ids) - len(template.to_reply)], start, is_turn=True)
    stream, writer = LiveStream(engine, scope, tiers, progress, trail), reply_writer(engine, on_text, trail.chose)
    text = writer.write(engine, stream, stream.prepare(ids, question), sampling)
    return Answer(text, trail.sources(trail.stretches(scope.store, text, writer.ends)), writer.usage(len(ids)))


def _turns(messages: Messages) -> tuple[str, list[tuple[str, str]]]:
    """The system prompt, and turns that alternate from the user's to the user's."""
    if not isinstance(messages, list | tuple) or not all(
        isinstance(one, Mapping) and one.get("role") in _ROLES and isinstance(one.get("content"), str)
        for one in messages
    ):
        raise InvalidInput('Messages are a list of {"role": "system", "user" or "assistant", "content": text}.')
    spoken = [one for one in messages if one["role"] != "system"]
    if not spoken or spoken[-1]["role"] != "user":
        raise InvalidInput("The last message must be the user's.")
    require_text(spoken[-1]["content"], "The last message")
    require_text("".join(one["content"] for one in messages), "The chat")
    turns = [(role, "\n\n".join(one["content"] for one in run)) for role, run in groupby(spoken, lambda m: m["role"])]
    system = "\n\n".join(one["content"] for one in messages if one["role"] == "system")
    return system, [("user", "")] * (turns[0][0] != "user") + turns
