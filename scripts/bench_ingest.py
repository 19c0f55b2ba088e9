"""The speed of `add`, against the bare model's forward pass over the same text.

python scripts/bench_ingest.py TEXT_FILE

The bare model runs without its output layer, and without the prefix or any earlier tokens, on the same chunks.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from common import RESULTS, SMALL_MODEL, save_results

from retro_mem import Memory, read_file
from retro_mem.lm.engine import row
from retro_mem.lm.reading import KEPT_TOKENS, READ_TOKENS


@torch.inference_mode()
def bare_forward(model, ids):
    for chunk in ids[:, :READ_TOKENS], *ids[:, READ_TOKENS:].split(READ_TOKENS - KEPT_TOKENS, dim=1):
        model.base_model(input_ids=chunk, use_cache=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--characters", type=int, default=24_000, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()

    book, rounds = read_file(args.file).text, []
    with tempfile.TemporaryDirectory() as folder, Memory(Path(folder) / "store", args.model) as memory:
        memory.add(book[-args.characters :])  # loads the compiled kernels
        for number in range(1, args.rounds + 1):
            text = book[number * args.characters :][: args.characters]
            ids = row(memory._engine.encoder.tokens(text).ids)
            start = time.perf_counter()
            memory.add(text)
            middle = time.perf_counter()
            bare_forward(memory._engine.model, ids)
            ours, bare = ids.numel() / (middle - start), ids.numel() / (time.perf_counter() - middle)
            rounds.append(
                {
                    "tokens": ids.numel(),
                    "tokens_per_s": round(ours),
                    "bare": round(bare),
                    "ratio": round(ours / bare, 3),
                }
            )
            print(rounds[-1], flush=True)
    save_results("ingest", {"model": args.model, "file": args.file.name, "rounds": rounds}, args.results)


if __name__ == "__main__":
    main()
