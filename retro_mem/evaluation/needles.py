"""Facts to find in one haystack, which grows from each length to the next. Each kind of fact is one function."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from retro_mem.evaluation.haystack import Filler, Haystack, Needle, Riddle
from retro_mem.evaluation.questions import Question, Subject, digest_of
from retro_mem.evaluation.vocabulary import COLOURS, NAMES, THINGS

DEPTHS = 5
MOST_SAMPLES = 50
_TOKENS_A_RIDDLE = 48  # about
_CROWDING = 1 / 3  # the most of a stretch that needles may take


class Draws:
    """Labels and values, none of them twice."""

    def __init__(self, seed: int) -> None:
        self.random, self._used = random.Random(seed), set[str]()
        self.stretch = 0.0, 0.0

    def new(self, draw: Callable[[], str]) -> str:
        while (text := draw()) in self._used:
            pass
        self._used.add(text)
        return text

    def label(self) -> str:
        return self.new(lambda: f"{self.random.choice(COLOURS)} {self.random.choice(THINGS)}")

    def person(self) -> str:
        return self.new(lambda: " ".join(self.random.sample(NAMES, 2)))

    def number(self) -> str:
        return self.new(lambda: str(self.random.randrange(10_000, 100_000)))

    def key(self) -> str:
        return self.new(lambda: f"{self.random.getrandbits(32):08x}")

    def like(self, key: str) -> str:
        """With one character changed."""
        at = self.random.randrange(len(key))
        return self.new(lambda: key[:at] + self.random.choice("0123456789abcdef") + key[at + 1 :])

    def anywhere(self, before: float | None = None) -> float:
        return self.random.uniform(self.stretch[0], self.stretch[1] if before is None else before)


def _asks(text: str, answer: str) -> Question:
    return Question(text, (answer,), scoring="value", values=r"\b\d{5}\b" if answer.isdigit() else r"\b[\da-f]{8}\b")


def _passkey(draws: Draws, at: float) -> Riddle:
    label, value = draws.label(), draws.number()
    needle = Needle(f"The pass key for the {label} is {value}.", at)
    return Riddle(_asks(f"What is the pass key for the {label}?", value), [needle])


def _lookalike(draws: Draws, at: float) -> Riddle:
    key, value, says = draws.key(), draws.number(), "The special number for {} is {}.".format
    others = [Needle(says(draws.like(key), draws.number()), draws.anywhere()) for _ in range(3)]
    return Riddle(_asks(f"What is the special number for {key}?", value), [Needle(says(key, value), at)], others)


def _pairs(draws: Draws, at: float) -> Riddle:
    pairs = [(draws.key(), draws.new(lambda: f"{draws.random.choice('abcdef')}{draws.key()[1:]}")) for _ in range(4)]
    needles = [Needle(f"Key {key} maps to {value}.", at + number / 100) for number, (key, value) in enumerate(pairs)]
    number = draws.random.randrange(len(pairs))
    return Riddle(_asks(f"What does key {pairs[number][0]} map to?", pairs[number][1]), [needles.pop(number)], needles)


def _overwritten(draws: Draws, at: float) -> Riddle:
    label, value, says = draws.label(), draws.number(), "The door code of the {} is {}.".format
    older = [Needle(says(label, draws.number()), draws.anywhere(before=at)) for _ in range(2)]
    return Riddle(
        _asks(f"What is the latest door code of the {label}?", value), [Needle(says(label, value), at)], older
    )


def _chain(draws: Draws, at: float) -> Riddle:
    label, person, value = draws.label(), draws.person(), draws.number()
    facts = [f"The keeper of the {label} is {person}.", f"The locker number of {person} is {value}."]
    draws.random.shuffle(facts)
    needles = [Needle(facts[0], draws.anywhere(before=at)), Needle(facts[1], at)]
    return Riddle(_asks(f"What is the locker number of the keeper of the {label}?", value), needles)


TASKS = {"passkey": _passkey, "lookalike": _lookalike, "pairs": _pairs, "overwritten": _overwritten, "chain": _chain}


def needle_subjects(
    filler: Filler, count: Callable[[str], int], tasks: Sequence[str], lengths: Sequence[int], samples: int, seed: int
) -> list[Subject]:
    """Up to `samples` questions for each task, length and fifth of the depth.

    New needles go in the new stretch. A fifth that lies before that is asked about needles that it already has.
    """
    draws, haystack, stages, start = Draws(seed), Haystack(filler, count), [], 0
    buried: list[tuple[float, Riddle]] = []
    for length in lengths:
        draws.stretch = start, length
        fitting = int((length - start) * _CROWDING / (_TOKENS_A_RIDDLE * len(tasks) * DEPTHS))
        new, old = [], []
        for task, low, high in _cells(tasks, length):
            if high > start:
                for _ in range(max(1, min(samples, fitting))):
                    riddle = TASKS[task](draws, at := draws.random.uniform(max(low, start), high))
                    new.append((at, replace(riddle, question=replace(riddle.question, task=task))))
            else:
                there = [riddle for at, riddle in buried if riddle.question.task == task and low <= at < high]
                old += draws.random.sample(there, min(samples, len(there)))
        haystack.grow(length, [needle for _, riddle in new for needle in riddle.needles])
        buried, start = buried + new, length
        questions = [riddle.asked() for riddle in old + [riddle for _, riddle in new]]
        stages.append(Subject("haystack", tuple(haystack.parts), questions, length))
    # A longer run starts with the same text, and so can go on with this one's store.
    return [replace(stage, store=digest_of((stages[0].digest, samples))) for stage in stages]


def _cells(tasks: Sequence[str], length: int) -> Iterator[tuple[str, float, float]]:
    for task in tasks:
        for depth in range(DEPTHS):
            yield task, length * depth / DEPTHS, length * (depth + 1) / DEPTHS
