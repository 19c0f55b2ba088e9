"""A conversation that is stored as it goes."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import safetensors.torch

from retro_mem.errors import InvalidInput, UnknownDocument
from retro_mem.lm.adding import add_entries, entry_of
from retro_mem.lm.answering import Answer
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.live.question import Question, question_in
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.live.trail import Trail
from retro_mem.lm.scope import Scope
from retro_mem.lm.writing import OnText, Sampling, reply_writer
from retro_mem.storage.documents import Record
from retro_mem.store import Entry, Snapshot
from retro_mem.text import require_text

_LONG_TURN_TOKENS = 2048


class Chat:
    """Made by `Memory.chat`.

    Its stream reads the transcript and nothing else, so what is saved holds no recalled text. Each reply is written
    on a branch, which is then dropped.
    """

    _stream: LiveStream
    _revision: int | None  # that of the stored conversation, unless another has changed it
    _new_system: str | None  # this chat's system prompt, until the conversation has it
    _saved_resets: int
    _intact: bool  # whether the stream has read every turn to its end

    def __init__(
        self, engine: Engine, scope: Scope, system: str | None, share: bool, tiers: Tiers, progress: bool
    ) -> None:
        assert scope.conversation is not None
        self.name = scope.conversation
        self._engine, self._scope, self._store, self._tiers = engine, scope, scope.store, tiers
        self._system, self._private, self._progress = system, not share, progress
        self._lock = threading.Lock()
        self._store.read(lambda snapshot: snapshot.require_kind(self.name, conversation=True))
        self._resume()

    def say(
        self,
        text: str,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        on_text: OnText = None,
    ) -> Answer:
        """Stores the user's turn, then writes and stores the reply, or as much of it as an interrupt leaves."""
        require_text(text, "The message")
        sampling, engine = Sampling(max_new_tokens, temperature, top_k, top_p, seed, stop), self._engine
        with self._lock:
            conversation = self._store.conversation(self.name)
            if not self._intact or (conversation and conversation.revision) != self._revision:
                self._resume()
            self._intact = False
            if self._new_system is not None:
                self._commit(self._entry("system", self._new_system))
                self._new_system = None
            turn = self._entry("user", text)
            address, ids = self._commit(turn).address, turn.tokens.tolist()
            question = question_in(engine, ids, 0, is_turn=True)
            self._stream.read(row(ids[: question.cut]))

            first = address if question.repeated else address + question.cut
            scope, trail = replace(self._scope, question=range(first, first + len(question.ids))), Trail()
            branch, rest = (
                self._stream.branch(scope, self._tiers, trail),
                ids[question.cut :] + engine.template.to_reply,
            )
            writer = reply_writer(engine, on_text, trail.chose)
            try:
                writer.write(
                    engine, branch, branch.prepare(rest, Question(0, question.ids, question.repeated)), sampling
                )
            finally:
                sources = trail.sources(trail.stretches(self._store, writer.text, writer.ends))
                self._finish(rest, writer.text, trail.documents(self._store, sources))
            return Answer(writer.text, sources, writer.usage(len(ids)))

    def _finish(self, rest: list[int], text: str, quoted: list[str]) -> None:
        reply = replace(self._entry("assistant", text or "\n"), quoted=quoted)  # a turn needs a token
        self._stream.read(row(rest + reply.tokens.tolist() + self._engine.template.to_user))
        # Until the next reset, reading the later turns again gives the same window.
        if self._stream.resets > self._saved_resets and self._revision is not None:
            tensors = {name: part.cpu().contiguous() for name, part in self._stream.checkpoint().items()}
            reply = replace(reply, checkpoint=(self._revision, safetensors.torch.save(tensors)))
        with suppress(UnknownDocument):  # the conversation has been forgotten meanwhile, and its reply goes with it
            self._commit(reply)
            self._saved_resets, self._intact = self._stream.resets, True

    def _entry(self, role: str, text: str) -> Entry:
        return entry_of(self._engine, self.name, text, role=role, private=self._private)

    def _commit(self, entry: Entry) -> Record:
        progress = self._progress and len(entry.tokens) >= _LONG_TURN_TOKENS
        ((record, _),) = add_entries(self._engine, self._store, [entry], progress=progress)
        self._revision = (record.address if self._revision is None else self._revision) + 1
        return record

    def _resume(self) -> None:
        """Starts from the checkpoint, if there is one, and reads at most a window of tokens."""
        self._revision, system, checkpoint, later = self._store.read(self._saved)
        self._new_system = None if self._system == system else self._system
        opening = self._engine.template.opening(self._new_system or system)
        stream = LiveStream(
            self._engine, self._scope, Tiers(self._tiers.state, recall=False, knn=False), self._progress
        )
        if len(opening) > stream.most_pinned:
            raise InvalidInput(
                f"The system prompt takes {len(opening):,} tokens, and {stream.most_pinned:,} can be kept through "
                "every reset. Shorten it, set a larger window, or add part of it as a document."
            )
        stream.read(row(opening))
        stream.pin(len(opening))
        if checkpoint is not None:
            stream.restore(safetensors.torch.load(checkpoint), leaving=len(later))
        stream.read(row(later[len(opening) - self._engine.bridge.window :]))
        self._stream, self._saved_resets, self._intact = stream, -1 if self._new_system else 0, True

    def _saved(self, snapshot: Snapshot) -> tuple[int | None, str | None, bytes | None, list[int]]:
        """The revision, the system prompt, the checkpoint, and the last of the tokens that came after it."""
        conversation, template = snapshot.contents.conversations.get(self.name), self._engine.template
        if conversation is None:
            return None, None, None, []
        turns, later, reply = snapshot.contents.named(self.name), list[int](), list[int]()
        systems = [turn for turn in turns if turn.role == "system"]
        system = snapshot.open(systems[-1]).whole_text() if systems else None
        if self._engine.bridge.recurrent and self._system not in (None, system):
            conversation.checkpoint_folder = None  # the old prompt is part of that state
        for turn in reversed(turns):
            if turn.folder == conversation.checkpoint_folder or len(later) >= self._engine.bridge.window:
                break
            ids = (
                []
                if conversation.withholds(turn)
                else snapshot.open(turn).tokens[-self._engine.bridge.window :].tolist()
            )
            if turn.role == "assistant":
                reply = ids
            elif turn.role == "user":
                later, reply = ids + template.to_reply + reply + template.to_user + later, []
        return conversation.revision, system, snapshot.checkpoint(conversation), later
