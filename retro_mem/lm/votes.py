"""Scores places in the text for a question, by the votes of its words and of its retrieval heads.

A vote fades with distance from its hit, so the best place is the centre of the evidence, wherever blocks begin.
The weights were fitted together on half of XQuAD and FairytaleQA, and put scores roughly in nats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retro_mem.indexers.terms import Terms, find_terms
from retro_mem.kernels.jit import Array
from retro_mem.kernels.votes import spread_votes
from retro_mem.lm.scope import Source
from retro_mem.storage.contents import PASSAGE_TOKENS
from retro_mem.storage.manifest import Profile
from retro_mem.store.indexes import NEIGHBORS

STRIDE_TOKENS = 16
_SEED_OCCURRENCES = 20_000  # only places near a head's hit, or near this many of the rarest terms, are scored
_FEWEST_NEIGHBORS, _LARGE_TOKENS = 8, 32_768
_WORDS, _WORDS_AROUND, _PAIRS, _HEADS = 0.4, 0.35, 0.18, 0.9


def _bell(width_tokens: int) -> Array:
    return np.exp(-0.5 * (np.arange(3 * width_tokens) / width_tokens) ** 2, dtype=np.float32)


_NEAR, _AROUND = _bell(40), _bell(320)


@dataclass(frozen=True)
class _Voters:
    """Each voter's hits, and their weights."""

    addresses: list[Array]
    weights: list[Array]

    def votes(self, places: Array, bell: Array, best_only: bool = False) -> Array:
        if not self.addresses:
            return np.zeros(len(places), np.float32)
        ends = np.cumsum([len(hits) for hits in self.addresses])
        weights = np.concatenate(self.weights).astype(np.float32)
        return spread_votes(places, ends, np.concatenate(self.addresses), weights, bell, best_only)


def score_places(
    sources: Sequence[Source], profile: Profile, question: str, queries: Sequence[Array], neighbors: int = NEIGHBORS
) -> tuple[Array, Array]:
    """Addresses that a passage could be centred on, and their scores, best first. `queries` are each head's [T, D]."""
    words, pairs = (_term_voters(sources, terms) for terms in find_terms(question))
    heads = _head_voters(sources, profile, queries, neighbors)
    rarest = np.concatenate([np.empty(0, np.int64), *sorted(words.addresses + pairs.addresses, key=len)])
    cells = np.unique(np.concatenate([rarest[:_SEED_OCCURRENCES], *heads.addresses]) // STRIDE_TOKENS)
    places = np.unique(cells[:, None] + np.arange(-2, 4)) * STRIDE_TOKENS
    scores = (
        _WORDS * words.votes(places, _NEAR)
        + _WORDS_AROUND * words.votes(places, _AROUND)
        + _PAIRS * pairs.votes(places, _NEAR)
        + _HEADS * heads.votes(places, _NEAR, best_only=True)
    )
    order = np.argsort(-scores, kind="stable")
    return places[order], scores[order]


def term_weight(addresses: Array, passages: int) -> float:
    """BM25's inverse document frequency, over passages. A term that is nowhere counts as one that is in one."""
    holding = min(passages, 1 + int(np.count_nonzero(np.diff(addresses // PASSAGE_TOKENS))))
    return float(np.log1p((passages - holding + 0.5) / (holding + 0.5)))


def _term_voters(sources: Sequence[Source], terms: Terms) -> _Voters:
    voters, passages = _Voters([], []), sum(source.passages for source in sources)
    for term in np.unique(terms.hashes).tolist():
        addresses = np.concatenate([source.occurrences(term) for source in sources])
        if len(addresses):
            voters.addresses.append(addresses)
            voters.weights.append(np.full(len(addresses), term_weight(addresses, passages)))
    return voters


def _head_voters(sources: Sequence[Source], profile: Profile, queries: Sequence[Array], neighbors: int) -> _Voters:
    """Each query votes with how far a key leads the last one that it fetched.

    Among few keys the best is often no match at all, so in a small store fewer are fetched, and they count for less.
    """
    voters, tokens = _Voters([], []), sum(source.tokens for source in sources)
    k = min(tokens, max(_FEWEST_NEIGHBORS, min(neighbors, NEIGHBORS * tokens // _LARGE_TOKENS)))
    trust = min(1, math.log1p(tokens / PASSAGE_TOKENS) / math.log(_LARGE_TOKENS / PASSAGE_TOKENS))
    for head, asked in zip(profile.heads, queries, strict=True):
        number = profile.key_heads.index((head.layer, head.key))
        found = [source.indexes[number].search(asked, k, ids=source.among) for source in sources]
        scores, addresses = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        scores, addresses = np.take_along_axis(scores, best, 1), np.take_along_axis(addresses, best, 1)
        voters.addresses.extend(addresses)
        voters.weights.extend((scores - scores[:, -1:]) * trust * head.weight / len(profile.heads))
    return voters
