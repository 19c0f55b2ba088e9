"""Follows a question on from the sentence that matches it best: to one that replaces it, and to those it leads to.

Each step needs every word of the question to be accounted for, so most questions take none.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from retro_mem.kernels.jit import Array
from retro_mem.lm import wording
from retro_mem.lm.passages import Files, Span, span_around
from retro_mem.lm.scope import Scope
from retro_mem.lm.sentences import Sentence, sentence_at, sentences_in, words_of
from retro_mem.lm.votes import term_weight
from retro_mem.store import Snapshot

_SENTENCE_TOKENS = 48  # words further apart are taken not to share a sentence
_MOST_MENTIONS = 32  # that are looked at, in each search
_RARE_MENTIONS = 8


@dataclass
class Trace:
    """`weights` are those of the question's words. The answer is expected in `leads`, and not in `outdated`."""

    weights: dict[int, float]
    spans: list[Span]
    leads: list[Sentence] = field(default_factory=list)
    outdated: list[Sentence] = field(default_factory=list)


class Follower:
    def __init__(self, snapshot: Snapshot, scope: Scope, question: str) -> None:
        self._snapshot, self._scope, self._question = snapshot, scope, question
        sources, nowhere = scope.sources(snapshot), np.empty(0, np.int64)
        self._files: dict[int, Files] = {}
        self._occurrences = cache(lambda word: np.concatenate([nowhere, *(s.occurrences(word) for s in sources)]))
        passages = sum(source.passages for source in sources)
        self.weights = {word: term_weight(self._occurrences(word), passages) for word in words_of(question)}

    def trace(self, candidates: list[Span], count: int) -> Trace:
        """From passages that are close to the best, of which `count` are wanted. Only an outdated one is given up."""
        found = Trace(self.weights, candidates[:count])
        sentences = [part for span in candidates for part in sentences_in(span) if not wording.asks(part.text)]
        best = max(sentences, key=lambda sentence: sentence.share_of(self.weights), default=None)
        if best is None or not best.words & self.weights.keys():
            return found
        best = sentence_at(best.span.files, _middle(best.span))  # a passage may have cut it
        # In "the last emperor", a word of order is one to match. Where the sentence lacks it, it asks for an order.
        order = (wording.LATEST | wording.EARLIEST).intersection(self.weights) - best.words
        found.weights = {word: weight for word, weight in self.weights.items() if word not in order}
        wanted = frozenset(found.weights)
        if not wanted <= best.words:
            found.leads = self._bridged(best, wanted)
        elif not (wording.asks_where(self._question) and not order & wording.EARLIEST and self._moved(found, wanted)):
            self._restated(found, best, wanted, order)
        first = Sentence(found.spans[0])
        if first.is_among(found.outdated) and not first.is_among(found.leads[:1]):
            main = self._passage_with(found.leads[0], candidates)
            found.spans = [main, *(span for span in found.spans[1:] if not span.overlap(main))]
        return found

    def _restated(self, found: Trace, best: Sentence, wanted: frozenset[int], order: frozenset[int]) -> None:
        """Of statements that differ only in a value the latest holds, unless the first is asked for."""
        earliest, mentions = bool(order & wording.EARLIEST), self._near(wanted)
        said = self._saying(wanted, mentions[:_MOST_MENTIONS] if earliest else mentions[-_MOST_MENTIONS:])
        others = [other for other in said if wording.restates(best.text, other.text, wanted)]
        if not others or not (order or len(wanted) > 1):
            return
        series = sorted([*others, best, *(s for s in said if s.text == best.text)], key=lambda s: s.address)
        if all(wording.stamp(s.text) for s in series):
            series.sort(key=lambda s: wording.stamp(s.text))
        chosen = series[0 if earliest else -1]
        # Unless an order is asked for, statements that stand together are a list.
        reach = 1 if order else _SENTENCE_TOKENS
        found.outdated = [s for s in series if abs(s.address - chosen.address) >= reach]
        found.leads = [chosen, *(s for s in series if s not in found.outdated)]

    def _moved(self, found: Trace, wanted: frozenset[int]) -> bool:
        """Whether a thing has been moved. It is then where its last mover was at the time, or has gone since."""
        moves = [s for s in self._saying(wanted, self._near(wanted)[-_MOST_MENTIONS:]) if wording.moves(s.text, wanted)]
        if not moves:
            return False
        *found.outdated, last = moves
        found.leads = [last]
        if (mover := words_of(wording.mover(last.text))) and not mover & wanted and not wording.names_place(last.text):
            mentions = self._near(mover)
            for some in np.split(mentions, [int(mentions.searchsorted(last.address))]):
                said = self._saying(mover, some[-_MOST_MENTIONS:])
                found.leads += [s for s in said if wording.goes(s.text, mover)][-1:]
        return True

    def _bridged(self, best: Sentence, wanted: frozenset[int]) -> list[Sentence]:
        """The sentence, and the latest that has a rare name from it together with the rest of the question."""
        missing = wanted - best.words
        for name in wording.names_in(best.text) if 3 * len(missing) <= 2 * len(wanted) else ():
            words = words_of(name) - wanted
            if words and len(mentions := self._near(words)) <= _RARE_MENTIONS:
                for other in reversed(self._saying(words | missing, mentions)):
                    # A capital that only ever starts a sentence marks no name.
                    if name in other.text and not (best.text.startswith(name) and other.text.startswith(name)):
                        return [best, other]
        return []

    def _passage_with(self, sentence: Sentence, candidates: list[Span]) -> Span:
        for span in candidates:
            if span.overlap(sentence.span) == len(sentence.span.addresses):
                return span
        span = span_around(sentence.span.files, _middle(sentence.span), candidates[0].score)
        _, _, is_cached = self._scope.near(self._snapshot, sentence.address)
        span.map_cache(is_cached, self._scope.store.manifest.model.channels)
        return span

    def _near(self, words: frozenset[int]) -> Array:
        """Addresses of the rarest word that have all the others close by."""
        places, *others = sorted(map(self._occurrences, sorted(words)), key=len)
        for other in others:
            before, after = (other.searchsorted(places + shift) for shift in (-_SENTENCE_TOKENS, _SENTENCE_TOKENS))
            places = places[before < after]
        return places

    def _saying(self, words: frozenset[int], addresses: Array) -> list[Sentence]:
        """The statements at some addresses that have all the words, in order."""
        found: dict[int, Sentence] = {}
        for address in addresses.tolist():
            record, open_files, _ = self._scope.near(self._snapshot, address)
            if record.address not in self._files:
                self._files[record.address] = open_files()
            sentence = sentence_at(self._files[record.address], address - record.address)
            if words <= sentence.words and not wording.asks(sentence.text):
                found[sentence.address] = sentence
        return list(found.values())


def _middle(span: Span) -> int:
    return (span.start + span.stop) // 2
