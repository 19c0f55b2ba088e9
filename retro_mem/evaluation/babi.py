"""bAbI's stories (Weston et al. 2015) with their facts spread, in order, through a book.

Several stories share a haystack, so all but the first get people and things of their own.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from retro_mem.corpus.documents import read_file
from retro_mem.errors import InvalidInput
from retro_mem.evaluation.haystack import Filler, Haystack, Needle, Riddle
from retro_mem.evaluation.questions import Question, Subject
from retro_mem.evaluation.vocabulary import NAMES, THINGS

BABI_TASKS = "babi1", "babi2", "babi3"
LONGEST_TOKENS = 32_768
_PEOPLE, _THINGS = ("Mary", "John", "Daniel", "Sandra"), ("apple", "football", "milk")
_PLACES = r"\b(?:bathroom|bedroom|garden|hallway|kitchen|office)\b"
_MOST_STORIES = min(len(NAMES) // len(_PEOPLE), len(THINGS) // len(_THINGS))
_CROWDING = 1 / 4  # the most of a haystack that facts may take


@dataclass(frozen=True)
class Story:
    """The facts up to a question, and the numbers among them of those that support its answer."""

    task: str
    facts: list[str]
    supporting: list[int]
    question: str
    answer: str


def read_stories(folder: Path, task: str, encoding: str) -> list[list[Story]]:
    """Each story of a task's test file, as it stands at each of its questions."""
    pattern = f"qa{task.removeprefix('babi')}_*test.txt"
    if not (paths := sorted(folder.glob(pattern))):
        raise InvalidInput(f"{folder} has no file named like {pattern}, which {task} needs.")
    stories: list[list[Story]] = []
    facts: dict[int, str] = {}
    for number, line in enumerate(read_file(paths[0], encoding=encoding).text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            label, rest = line.split(maxsplit=1)
            if int(label) == 1:
                stories, facts = [*stories, []], {}
            if "\t" not in rest.strip():
                facts[int(label)] = rest.strip()
                continue
            question, answer, support = (part.strip() for part in rest.strip().split("\t"))
            supporting = [list(facts).index(int(label)) for label in support.split()]
            stories[-1].append(Story(task, list(facts.values()), supporting, question, answer))
        except (ValueError, IndexError) as error:
            raise InvalidInput(f"Line {number} of {paths[0]} is not in bAbI's format.") from error
    if not any(stories):
        raise InvalidInput(f"{paths[0]} has no questions.")
    return [story for story in stories if story]


def babi_subjects(
    filler: Filler,
    count: Callable[[str], int],
    tasks: Sequence[list[list[Story]]],
    lengths: Sequence[int],
    questions: int,
    seed: int,
) -> Iterator[Subject]:
    """The same questions at every length, one from each story, in as few haystacks as hold them."""
    generator = random.Random(seed)
    stories = [generator.choice(story) for task in tasks for story in generator.sample(task, min(questions, len(task)))]
    for length in sorted({min(length, LONGEST_TOKENS) for length in lengths}):
        for number, some in enumerate(_shares(stories, count, length), 1):
            names, things = generator.sample(NAMES, len(NAMES)), generator.sample(THINGS, len(THINGS))
            casts = [
                {},
                *({old: (names if old in _PEOPLE else things).pop() for old in _PEOPLE + _THINGS} for _ in some[1:]),
            ]
            riddles = [_riddle(story, cast, generator, length) for story, cast in zip(some, casts, strict=True)]
            haystack = Haystack(filler, count)
            haystack.grow(length, [needle for riddle in riddles for needle in riddle.needles])
            yield Subject(f"bAbI {number}", ("".join(haystack.parts),), [riddle.asked() for riddle in riddles], length)


def _shares(stories: list[Story], count: Callable[[str], int], length: int) -> list[list[Story]]:
    shares: list[list[Story]] = []
    room = 0.0
    for story in stories:
        tokens = count(" ".join(story.facts))
        if tokens > room or len(shares[-1]) == _MOST_STORIES:
            shares, room = [*shares, []], length * _CROWDING
        shares[-1].append(story)
        room -= tokens
    return shares


def _riddle(story: Story, cast: dict[str, str], generator: random.Random, length: int) -> Riddle:
    def recast(text: str) -> str:
        return re.sub(r"\w+", lambda word: cast.get(word[0], word[0]), text)

    positions = sorted(generator.uniform(0, length) for _ in story.facts)
    needles = [Needle(recast(fact), at) for fact, at in zip(story.facts, positions, strict=True)]
    question = Question(recast(story.question), (story.answer,), scoring="value", values=_PLACES, task=story.task)
    others = [needle for number, needle in enumerate(needles) if number not in story.supporting]
    return Riddle(question, [needles[number] for number in story.supporting], others)
