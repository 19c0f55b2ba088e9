"""Kills writers at random moments, and checks the store after each: python kills.py STORE KILLS."""

import collections
import json
import os
import random
import signal
import sys
import time

import torch
from conftest import keys_of, texts_of

from retro_mem import Memory
from retro_mem.indexers.terms import find_terms
from retro_mem.lm.calibration import sample_text

PROSE = sample_text()


def work(memory, chooser, tell):
    """Says what it is about to do, and then that it has."""
    while True:
        held, id = texts_of(memory), chooser.choice("abcdef")
        if chooser.random() < 0.2:
            tell(["compact", held])
            memory.compact()
        elif id in held and chooser.random() < 0.6:
            tell(["forget", {name: text for name, text in held.items() if name != id}])
            memory.forget(id)
        else:
            text = PROSE[chooser.randrange(9000) :][: chooser.choice([40, 2000, 2000, 20_000])]
            text = (
                held.get(id, "")[:1000] if chooser.random() < 0.5 else ""
            ) + f"{text} zebra{chooser.getrandbits(30)}"
            tell(["add", held | {id: text}])
            memory.add(text, id)
        tell(None)


def is_indexed(memory, id, word):
    """Asked of the indexes, since a model with random weights may rank any passage first."""
    record, (term,) = memory._store.record(id), find_terms(word)[0].hashes.tolist()
    places = memory._store.read(lambda store: store.lexical().occurrences(term))
    return any(place in record.addresses for place in places.tolist()) and keys_of(memory, id).any(1).all()


def main(path, kills):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    chooser, interrupted = random.Random(0), collections.Counter()
    with Memory(path, dtype="float32") as memory:
        memory.add(PROSE[:20_000] + " okapi", "kept")
        memory.compact()
        for _ in range(kills):
            allowed, seed, log = [texts_of(memory)], chooser.random(), f"{path}.log"
            with open(log, "w", buffering=1) as file:
                if not (child := os.fork()):
                    try:
                        work(memory, random.Random(seed), lambda said: print(json.dumps(said), file=file))
                    finally:
                        os._exit(1)
            time.sleep(chooser.uniform(0.02, 1))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL, "the writer failed by itself"
            doing = "nothing"
            with open(log) as file:
                for said in (json.loads(line) for line in file if line.endswith("\n")):
                    doing, allowed = ("nothing", allowed[-1:]) if said is None else (said[0], [*allowed, said[1]])
            interrupted[doing] += 1
            with Memory(path, memory._engine.model, tokenizer=memory._engine.tokenizer) as fresh:
                found = texts_of(fresh)
                assert found == texts_of(memory)
                assert found in allowed
                assert fresh.verify() == []
                for id, text in found.items():
                    assert is_indexed(fresh, id, text.split()[-1])
                    assert fresh.search("anything", documents=id)[0].document == id
        memory.compact()
        assert len(os.listdir(f"{path}/documents")) == len(memory.documents())
        assert not os.listdir(f"{path}/pending") + os.listdir(f"{path}/drafts")
    print(json.dumps(interrupted))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
