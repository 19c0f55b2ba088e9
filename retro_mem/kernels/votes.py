"""Spreads scattered hits over nearby places of the text."""

import numpy as np

from retro_mem.kernels.jit import Array, kernel

SATURATION = 1.2  # BM25's k1


@kernel
def spread_votes(places: Array, ends: Array, addresses: Array, weights: Array, bell: Array, best_only: bool) -> Array:
    """A score for each of the sorted `places`, summed over voters. Voter v's hits end at ends[v].

    A hit counts bell[distance] at a place. With `best_only` a voter gives its best weight times that. Otherwise the
    counts add up and saturate as in BM25, times the voter's weight, which all its hits must share.
    """
    scores, votes = np.zeros(len(places), np.float32), np.zeros(len(places), np.float32)
    touched, start = np.empty(len(places), np.int64), 0
    for end in ends:
        count = 0
        for hit in range(start, end):
            place = np.searchsorted(places, addresses[hit] - len(bell) + 1)
            while place < len(places) and places[place] - addresses[hit] < len(bell):
                share, before = bell[abs(places[place] - addresses[hit])], votes[place]
                votes[place] = max(before, share * weights[hit]) if best_only else before + share
                if before == 0 and votes[place] > 0:
                    touched[count] = place
                    count += 1
                place += 1
        for place in touched[:count]:
            vote, votes[place] = votes[place], 0
            scores[place] += vote if best_only else weights[start] * vote * (SATURATION + 1) / (vote + SATURATION)
        start = end
    return scores
