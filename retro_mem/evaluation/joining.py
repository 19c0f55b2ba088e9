"""Picks the questions to ask, and joins short contexts into long documents."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from retro_mem.errors import InvalidInput
from retro_mem.evaluation.questions import Context, Question, Subject

_BETWEEN = "\n\n"


def pick(contexts: list[Context], half: int | None, longest: int | None, most: int | None, seed: int) -> list[Context]:
    """The same contexts, with only the picked questions: those of one half, then of its longest, then a sample."""
    groups = {group: number for number, group in enumerate(dict.fromkeys(context.group for context in contexts))}
    asked = [n for n, context in enumerate(contexts) if half is None or groups[context.group] % 2 == half - 1]
    if longest is not None:
        asked = sorted(sorted(asked, key=lambda n: -len(contexts[n].text))[:longest])
    places = [(n, m) for n in asked for m in range(len(contexts[n].questions))]
    if not places:
        raise InvalidInput("No question is left to ask.")
    random.Random(seed).shuffle(places)  # so that a larger sample holds a smaller one
    kept = set(places[:most])
    return [
        replace(context, questions=[question for m, question in enumerate(context.questions) if (n, m) in kept])
        for n, context in enumerate(contexts)
    ]


def subjects_of(contexts: list[Context], lengths: Sequence[int], count: Callable[[str], int]) -> list[Subject]:
    """Each context alone, or all of them joined to each of some lengths. `count` gives a text's tokens."""
    if not lengths:
        asked = (context for context in contexts if context.questions)
        return [Subject(c.name, (c.text,), c.questions, 1 << (count(c.text) - 1).bit_length()) for c in asked]
    tokens = [count(context.text) for context in contexts]
    lengths = sorted({min(length, sum(tokens)) for length in lengths})
    return [subject for length in lengths for subject in _joined(contexts, tokens, length) if subject.questions]


def _joined(contexts: list[Context], tokens: list[int], length: int) -> Iterator[Subject]:
    """The last document is filled up with the first contexts, whose questions are not asked again."""
    done = 0
    while done < len(contexts):
        first, held, characters = done, 0, 0
        texts, questions = list[str](), list[Question]()
        for number in chain(range(first, len(contexts)), range(first)):
            if held >= length:
                break
            if number >= first:
                questions += [question.moved(characters) for question in contexts[number].questions]
                done += 1
            texts.append(contexts[number].text)
            held, characters = held + tokens[number], characters + len(texts[-1]) + len(_BETWEEN)
        name = contexts[first].name + (f" and {len(texts) - 1} more" if len(texts) > 1 else "")
        yield Subject(name, (_BETWEEN.join(texts),), questions, length)
