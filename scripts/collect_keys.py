"""Collects real keys, and queries for them, for the index benchmarks.

python scripts/collect_keys.py head FOLDER TEXT... [--store STORE...]
python scripts/collect_keys.py hidden FOLDER TEXT...

`head`: one retrieval head's keys, searched by inner product with that head's queries. Keys that a store already has
come first. `hidden`: final hidden states, searched by cosine once centred. The queries, and a sample to tune on, come
from the text that follows the keys. Queries are collected twice: after the first 200k keys, and after them all.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from common import SIZES, SMALL_MODEL

from retro_mem import read_file
from retro_mem.lm.engine import Engine, row
from retro_mem.lm.loading import load
from retro_mem.lm.reading import stream_through
from retro_mem.store import Store

LAYER, QUERY_HEAD, KEY_HEAD = 18, 6, 2
ASKED = 5120  # enough for 4,000 queries and 1,024 to tune on
CONTEXT = 256


def head_vectors(engine, stores, ids, count):
    keys, known = [], []
    for path in stores:
        with closing(Store(path)) as store:
            number = store.manifest.profile.key_heads.index((LAYER, KEY_HEAD))
            keys.append(store.read(lambda s, n=number: (log := s.indexes.public[n]._log).keys.data[log.live_rows()]))
            known += store.read(lambda s: [np.array(s.open(record).tokens) for record in s.contents.records()])
    ids = np.concatenate([*known, ids])
    if len(unread := ids[sum(map(len, keys)) : count]):
        stream_through(
            engine,
            row(unread),
            LAYER + 1,
            lambda part: keys.append(part.kv[0, :, LAYER, 0, KEY_HEAD].float().numpy().copy()),
        )

    def queries(start):
        batches = row(ids[start : start + ASKED]).reshape(-1, 512).split(1)
        return torch.cat([engine.prefix.queries(batch, [LAYER])[LAYER][0, QUERY_HEAD] for batch in batches]).numpy()

    return np.concatenate(keys), queries


@torch.inference_mode()
def hidden_vectors(engine, ids, count):
    states = np.empty((count + ASKED, engine.model.config.hidden_size), np.float32)
    for start in range(0, len(states), 4 * CONTEXT):
        batch = row(ids[start : start + 4 * CONTEXT]).reshape(4, CONTEXT)
        found = engine.model.base_model(input_ids=batch, use_cache=False).last_hidden_state.flatten(0, 1)
        states[start : start + len(found)] = found[: len(states) - start].float().numpy()
    states -= states[::100].mean(0)
    return states, lambda start: states[start : start + ASKED]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["head", "hidden"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--store", type=Path, nargs="+", default=[])
    parser.add_argument("--size", choices=SIZES, default="1M")
    args = parser.parse_args()
    count = SIZES[args.size]

    engine = Engine(
        load(SMALL_MODEL if args.kind == "head" else "distilbert/distilgpt2", None, None, "cpu", None), None
    )
    ids = np.concatenate([engine.encoder.tokens(read_file(path).text).ids for path in args.texts])
    keys, queries = (
        head_vectors(engine, args.store, ids, count) if args.kind == "head" else hidden_vectors(engine, ids, count)
    )
    args.folder.mkdir(parents=True, exist_ok=True)
    np.save(args.folder / f"{args.kind}.npy", keys[:count])
    for name, size in SIZES.items():
        if size <= count:
            np.save(
                args.folder / f"{args.kind}-{name}-queries.npy", np.random.default_rng(0).permutation(queries(size))
            )


if __name__ == "__main__":
    main()
