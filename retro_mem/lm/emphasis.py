"""Steers attention toward the sentences of a passage that match the question. A small model often reads the wrong one.

Nothing is taken away, so an answer in the sentence after the match can still be read.
"""

from collections.abc import Iterator

import numpy as np

from retro_mem.lm.following import Trace
from retro_mem.lm.passages import Span
from retro_mem.lm.sentences import sentences_in
from retro_mem.lm.wording import opens, refers_back

# Added to attention logits: for each sentence's share of the question, and for how far that trails the best one's.
_RAISED, _LOWERED = 1.25, 2.5
_OPENED_SENTENCES = 4  # that share in the match of a question or a heading before them
_REFERRING_SHARE = 0.7


def emphasize(spans: list[Span], trace: Trace) -> None:
    shares = [list(_shares(span, trace)) for span in spans]
    best = max((share for parts in shares for _, share in parts), default=0)
    for span, parts in zip(spans, shares, strict=True):
        tokens, found = np.array(parts).T
        span.emphasis = np.repeat(_RAISED * found - _LOWERED * (best - found), tokens.astype(int))


def _shares(span: Span, trace: Trace) -> Iterator[tuple[int, float]]:
    """Each sentence's tokens, and its share of the question."""
    share, opener, left = 0.0, 0.0, 0
    for sentence in sentences_in(span):
        inherited = _REFERRING_SHARE * share if refers_back(sentence.text) else 0
        share, left = max(sentence.share_of(trace.weights), inherited), left - 1
        if opens(sentence.text):
            opener, left = share, _OPENED_SENTENCES + 1
        if sentence.is_among(trace.leads) or sentence.is_among(trace.outdated):
            share = float(sentence.is_among(trace.leads))
        elif left > 0:
            share = max(share, opener)
        yield len(sentence.span.addresses), share
