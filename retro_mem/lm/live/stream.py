"""A stream with every tier: window, state, recall and kNN-LM."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from retro_mem.errors import ModelError
from retro_mem.lm.bridge import Attend, Output
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.live import choosing, placing
from retro_mem.lm.live.cue import CUE_TOKENS, Cue
from retro_mem.lm.live.mixer import Mixer
from retro_mem.lm.live.question import Question, find_all, question_in_prompt
from retro_mem.lm.live.state import State
from retro_mem.lm.live.state_fit import SINK_TOKENS, state_fit, usable_places
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.live.trail import Trail
from retro_mem.lm.overlay import OVERLAY_ADDRESS, Overlay
from retro_mem.lm.passages import Span
from retro_mem.lm.scope import Scope
from retro_mem.lm.stream import Stream
from retro_mem.lm.window import Window
from retro_mem.storage.contents import PASSAGE_TOKENS

CHUNK_TOKENS = 128
_FIRST_CHUNK_TOKENS = 16
_PLACES_A_PASSAGE = 4 * PASSAGE_TOKENS


class LiveStream(Stream):
    """One row. Attention sees the state's slots, the pinned tokens, recalled passages, and then the latest tokens.

    Between chunks, the oldest tokens of a full window go to the state and the overlay, and the passages are chosen
    anew. That draws on earlier tokens only. Until there is anything to flush or recall, it is the stock model.
    """

    def __init__(self, engine: Engine, scope: Scope, tiers: Tiers, progress: bool, trail: Trail | None = None) -> None:
        super().__init__(engine.bridge)
        self._engine, self._progress = engine, progress
        self._state: State | None = None
        self._pinned_tokens: int | None = None  # until it is known, they are the first of `_recent`
        self._front: list[range] = []  # the addresses of the passages after them
        self._seen = 0
        self.resets = 0
        places = usable_places(engine.bridge)
        if places < _PLACES_A_PASSAGE:
            raise ModelError(f"{engine.record.name} has {places} positions, and this needs {_PLACES_A_PASSAGE}.")
        self._passages = min(choosing.CHUNK_PASSAGES, places // _PLACES_A_PASSAGE)
        self._size_with_passages = min(engine.bridge.window, places - self._passages * PASSAGE_TOKENS)
        self._begin(scope, tiers, trail)

    def _begin(self, scope: Scope, tiers: Tiers, trail: Trail | None) -> None:
        self._scope, self._tiers, self._trail = scope, tiers, trail
        self._mixer = (
            Mixer(self._engine, scope.store, tiers, self._progress) if tiers.knn and tiers.knn_weight != 0 else None
        )
        self._own = [False] * self._recent.shape[1]  # which recent tokens are to be flushed: no passage's are
        self._hidden = []  # of those
        heads = scope.store.manifest.profile.heads if tiers.recall else ()
        self._cue, self._recalls = Cue(heads), bool(heads)
        self._due, self._generation = 0, -1  # tokens left in this chunk, and the store's commit when it began

    def branch(self, scope: Scope, tiers: Tiers, trail: Trail) -> Self:
        """A stream that goes on from here with other tiers. This one is left as it is."""
        twin = copy.copy(self)
        twin.window = self.window.copy()
        twin._begin(scope, tiers, trail)
        return twin

    @property
    def most_pinned(self) -> int:
        return self._size_with_passages // 2

    def pin(self, count: int) -> None:
        """Keeps the first tokens through every reset."""
        self._pinned, self._pinned_tokens = self.window.head(count), count
        self._take_oldest(count)
        self._recent = self._recent[:, count:]

    def prepare(self, prompt: list[int], question: Question | None = None) -> list[int]:
        """Reads a prompt up to its question, and then passages for that. Returns the rest, which is never empty."""
        if not self._tiers.recall:
            return prompt
        question, recalls = question or question_in_prompt(self._engine, prompt), self._recalls
        self._recalls, rest = False, prompt[question.cut :]
        self.read(row(prompt[: question.cut]))
        again = (self._engine.separator + question.ids) * question.repeated
        if self._held + len(rest) > self._size:  # what the rest would push out must be found in the overlay
            self._slide(len(rest), [])
        self._generation = self._scope.store.generation()
        room = self._size_with_passages - (self._pinned_tokens or 0) - len(rest) - len(again) - 2 * SINK_TOKENS
        if spans := choosing.for_question(self._engine, self._scope, question.ids, room):
            self._insert_passages(spans, again, len(rest), after=question.repeated)
        self._recalls, self._due = recalls, len(rest) + self._chunk
        return rest

    def _insert_passages(self, spans: list[Span], again: list[int], following: int, after: bool) -> None:
        engine = self._engine
        parts: list[placing.Part] = [(engine.separator, None)] * after
        if not self._seen:  # stored keys were read after a first token, on which attention rests
            parts.append((engine.template.prefix[:1], None))
        parts += [*placing.in_line(engine, spans, self._scope.conversation), (again or engine.separator, None)]
        self._slide(sum(len(ids) for ids, _ in parts) + following, [])
        self._note(spans)
        for ids, stored in parts:
            if stored is not None:
                self.splice(stored[None], [len(stored)])
            elif ids:
                self._run(row(ids).to(self.bridge.device), super()._attend(None))
            self._recent = torch.cat([self._recent, row(ids).to(self.bridge.device)], dim=1)
            self._own += [False] * len(ids)

    def checkpoint(self) -> dict[str, Tensor]:
        """What `restore` needs. It is much smaller than the window, which is read again from its ids."""
        state = vars(self._state) if self._state else {}
        recurrent = {} if self.window.recurrent is None else dict(self.window.recurrent.tensors())
        return {"ids": self._recent, **state, **recurrent}

    def restore(self, checkpoint: dict[str, Tensor], leaving: int) -> None:
        """Into a stream that holds its pinned tokens only, leaving room for some more."""
        if "means" in checkpoint and self._tiers.state:
            self._state = State(*(checkpoint[name].to(self.bridge.device) for name in ("means", "counts")))
            self._restart(self._new_front([]), keep=0)
        ids = checkpoint["ids"]
        self.read(ids[:, max(0, ids.shape[1] + self._held + leaving - self._size) :])
        if self.window.recurrent is not None:
            with torch.inference_mode():
                self.window.recurrent.load(checkpoint, self.bridge.device)

    @property
    def _held(self) -> int:
        return (self._pinned_tokens or 0) + self._recent.shape[1]

    @property
    def _chunk(self) -> int:
        """Where keys cannot be moved, each reset reads the window again, so there must be few."""
        free = self._size - (self._pinned_tokens or 0)
        return free // 2 if self.bridge.rotary is None else min(CHUNK_TOKENS, free // 2)

    def _make_room(self) -> int:
        changed = self._tiers.recall and self._scope.store.generation() != self._generation
        if changed and self._seen and not self.bridge.layers:
            self._recall_in_line()
        if self._due <= 0 or self._held >= self._size or changed:
            self._next_chunk()
        return min(self._due, self._size - self._held)

    def _recall_in_line(self) -> None:
        """With no attention, the only way to a new passage is to read it, and then the last tokens again."""
        last = self._recent[0, -CUE_TOKENS:].tolist()
        if spans := choosing.for_question(self._engine, self._scope, last, self.most_pinned):
            self._insert_passages(spans, self._engine.separator + last, following=1, after=True)

    def _next_chunk(self) -> None:
        if self._mixer is not None:
            self._mixer.learn()
        self._generation = self._scope.store.generation()
        stored = (self._recalls or self._mixer is not None) and self._scope.store.totals().tokens > 0
        if self._held >= self._size or (
            self._recalls and (stored or self.resets or self._front) and self._settle_pinned(sinks=1)
        ):
            self._slide(self._chunk if self._held >= self._size else 0, None)
        # At the start, a few tokens are enough to find the topic.
        early = stored and not self.resets
        self._due = min(self._chunk, max(_FIRST_CHUNK_TOKENS, self._seen)) if early else self._chunk

    def _settle_pinned(self, sinks: int) -> bool:
        """Pins the system prompt, or else the first tokens. False while the tokens so far cannot tell.

        Passages come after them, so a text that has lost nothing yet gives up as few as it can.
        """
        if self._pinned_tokens is None:
            template, ids = self._engine.template, self._recent[0, : self.most_pinned].tolist()
            count = sinks
            if template.user_header and ids[: len(template.system_header)] == template.system_header != []:
                found = find_all(ids, template.user_header)
                count = found[0] + len(template.user_header) if found else self.most_pinned
            if count > len(ids):
                return False
            self.pin(count)
        return True

    def _slide(self, room: int, spans: list[Span] | None) -> None:
        """Makes room for some tokens, and puts passages in front: those given, or else the best for the last tokens."""
        if self._held + room > self._size and not self._settle_pinned(SINK_TOKENS):
            self.pin(self._recent.shape[1])
        count = max(0, min(self._recent.shape[1], self._held + room - self._size))
        with self.bridge.running():
            if count:
                self._evict(count)
            if spans is None:
                spans = self._recall() if self._recalls else []
            # Where the context has no room to spare, the window shrinks for the first passages.
            shrinks = bool(spans) and self._size > self._size_with_passages
            front = [] if shrinks else [span.addresses for span in spans]
            if count or front != self._front:
                self._front = front
                self._restart(self._new_front(spans if front else []), keep=self._recent.shape[1] - count)
            if shrinks:
                self._size = self._size_with_passages
                self._slide(self._chunk if self._held >= self._size else 0, spans)

    def _evict(self, count: int) -> None:
        self.resets += 1
        tiers, bridge, ids = self._tiers, self.bridge, self._recent[0].cpu().numpy()
        # Keys that hold their positions would pass for recent ones, and recurrent layers have a state of their own.
        own, folds = np.array(self._own), tiers.state and bridge.splices
        hidden = self._take_oldest(count)
        if not (folds or tiers.recall or self._mixer):
            return
        kv = self._keys_and_values(len(self.window) - len(ids), count)[0].float()
        if folds:
            tokens = kv.permute(1, 3, 0, 2, 4).flatten(3)
            metric = state_fit(self._engine, self._progress)["metric"]
            self._state = (self._state or State.empty(tokens)).folded(tokens, metric)
        if (tiers.recall or self._mixer) and (flushed := int(own[:count].sum())):
            keys = self._mixer.keys(hidden) if self._mixer and hidden is not None else np.empty((flushed, 0))
            if self._scope.overlay is None:
                self._scope = replace(self._scope, overlay=self._new_overlay(keys.shape[1]))
            assert self._scope.overlay is not None
            following = np.append(ids[own], ids[-1])[1 : flushed + 1]
            self._scope.overlay.take(ids[own][:flushed], following, kv.cpu()[own[:count]], keys)

    def _take_oldest(self, count: int) -> Tensor | None:
        """The hidden states of those that are the stream's own."""
        own, self._own = sum(self._own[:count]), self._own[count:]
        if not self._hidden:
            return None
        hidden = torch.cat(self._hidden)
        self._hidden = [hidden[own:]]
        return hidden[:own]

    def _new_overlay(self, key_dim: int) -> Overlay:
        manifest, recall = self._scope.store.manifest, self._tiers.recall
        channels = manifest.model.channels if recall and self.bridge.rotary is not None else 0
        heads = manifest.profile.key_heads if recall else []
        return Overlay(self._engine.encoder, heads, manifest.model.head_dim, key_dim, channels)

    def _recall(self) -> list[Span]:
        queries, recent = self._cue.queries(self._asking), self._recent[0].tolist()
        return choosing.for_chunk(self._engine, self._scope, recent, queries, self._passages) if queries else []

    def _new_front(self, spans: list[Span]) -> Window:
        self._note(spans)
        slots = self._state.slots(state_fit(self._engine, self._progress)) if self._state else None
        return placing.front(self._engine, self._pinned, spans, slots)

    def _note(self, spans: list[Span]) -> None:
        for span in spans:
            if self._trail is not None and span.addresses.start < OVERLAY_ADDRESS:
                self._trail.recalled(span)

    def _attend(self, depth: int | None) -> Attend:
        window, start = self.window, len(self.window)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, reach: int | None) -> Tensor:
            self._cue.note(layer, q, start, scale)
            return window.attend(layer, q, k, v, scale, reach)

        return attend

    def _took(self, ids: Tensor, output: Output) -> Output:
        """Also mixes the neighbors into the logits."""
        self._recent = torch.cat([self._recent, ids], dim=1)
        self._own += [True] * ids.shape[1]
        self._seen, self._due = self._seen + ids.shape[1], self._due - ids.shape[1]
        logits, hidden = output.logits, output.hidden
        if self._mixer is None or hidden is None:
            return output
        self._hidden.append(hidden[0])
        if logits is None:
            return output
        first = ids.shape[1] - logits.shape[1]
        mixed = self._mixer.mix(self._scope, logits[0], hidden[0, first:], ids[0, first + 1 :], self._trail)
        return Output(mixed[None], hidden)
