"""The store at work: many small documents, opening a large one, and a server under load.

python scripts/bench_store.py lines TEXT
python scripts/bench_store.py open SMALL_STORE LARGE_STORE
python scripts/bench_store.py load TEXT [--seconds N] [--window N]

`open` adds sentences to both stores, and forgets them afterwards.
"""

import argparse
import collections
import itertools
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from common import RESULTS, SMALL_MODEL, anonymous_mb, save_results, served, timed

from retro_mem import Document, Memory, read_file

CLIENTS = 16


def lines(args):
    """Each line of a book is a document. The long one is timed before and after."""
    text, rates = read_file(args.paths[0]).text, []
    documents = [Document(line) for line in list(dict.fromkeys(filter(str.strip, text.splitlines())))[:10_000]]
    with tempfile.TemporaryDirectory() as folder, Memory(Path(folder) / "store", SMALL_MODEL) as memory:
        memory.add(text[-20_000:])
        for batch in [Document(text[:80_000])], documents, [Document(text[80_000:160_000])]:
            start, tokens = time.perf_counter(), sum(added.tokens for added in memory.add_all(batch))
            rates.append(
                {"documents": len(batch), "tokens": tokens, "rate": round(tokens / (time.perf_counter() - start))}
            )
    return {"runs": rates, "ratio": round(2 * rates[1]["rate"] / (rates[0]["rate"] + rates[2]["rate"]), 2)}


def opening(args):
    """The stores take turns, and share one loaded model. The first round also compiles and upgrades."""
    with Memory(args.paths[0]) as memory:
        engine = memory._engine

    def add(path, id):
        with Memory(path) as memory:
            memory._engine = engine
            memory.add(f"The ferry of {id} leaves the north pier at a quarter past seven.", id)

    ids, figures = [f"opening-{number}" for number in range(12)], []
    times = [[timed(add, path, id) for path in args.paths] for id in ids][1:]
    for path, seconds in zip(args.paths, zip(*times, strict=True), strict=True):
        with Memory(path) as memory:
            memory.forget(*ids)
            figures.append({"tokens": memory.info()["tokens"], "median_ms": round(1000 * statistics.median(seconds))})
    return {"stores": figures, "ratio": round(figures[-1]["median_ms"] / figures[0]["median_ms"], 2)}


def load(args):
    """Each client asks for its own number: half from a document, and half from their own stored conversation.

    One writer adds over HTTP, and another straight to the store. An answer is mixed up if it has another's number.
    """
    import openai

    text, counts, ram_mb = read_file(args.paths[0]).text, collections.Counter(), []
    numbers = [str(40_009 + 3571 * n) for n in range(CLIENTS)]
    with tempfile.TemporaryDirectory() as folder, Memory(Path(folder) / "store", SMALL_MODEL) as memory:
        memory.add_all(
            Document(f"The code of locker {n + 1} is {numbers[n]}.", f"locker-{n}") for n in range(1, CLIENTS, 2)
        )
        with (
            served(memory._store.path, "--window", str(args.window)) as (url, pid),
            ThreadPoolExecutor(CLIENTS + 2) as pool,
        ):
            end = time.monotonic() + args.seconds

            def client(n):
                api = openai.OpenAI(base_url=url, api_key=f"client-{n}", max_retries=0)
                extra = {"documents": [f"locker-{n}"]} if n % 2 else {"conversation": "mine", "documents": []}
                question = f"What is the code of locker {n + 1}?"
                for turn in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
                    said = question if turn or n % 2 else f"The code of locker {n + 1} is {numbers[n]}."
                    options = {"model": "any", "messages": [{"role": "user", "content": said}], "max_tokens": 20}
                    chunks = list(api.chat.completions.create(**options, stream=True, extra_body=extra))
                    answer = "".join(chunk.choices[0].delta.content for chunk in chunks)
                    seen = set(re.findall(r"\d{5}", answer + str([source["text"] for source in chunks[-1].sources])))
                    counts.update(
                        answers=1, own_number=numbers[n] in answer, mixed_up=bool(seen & set(numbers) - {numbers[n]})
                    )

            def writer(add, start):
                while time.monotonic() < end:
                    add(text[(start := start + 400) :][:400])
                    counts.update(adds=1)
                    time.sleep(2)

            api = openai.OpenAI(base_url=url, api_key="writer", max_retries=0)
            tasks = [pool.submit(client, n) for n in range(CLIENTS)] + [pool.submit(writer, memory.add, 0)]
            tasks.append(
                pool.submit(writer, lambda text: api.post("add", body={"text": text}, cast_to=object), 200_000)
            )
            while time.monotonic() < end:
                ram_mb.append(anonymous_mb(pid))
                time.sleep(1)
            errors = [repr(error) for task in tasks if (error := task.exception())]
        fifths = [round(float(part.mean())) for part in torch.tensor(ram_mb, dtype=float).tensor_split(5)]
        return {
            "seconds": args.seconds,
            "window": args.window,
            **counts,
            "errors": errors,
            "damage": len(memory.verify()),
            "ram_mb_by_fifth": fifths,
        }


def main():
    jobs = {"lines": lines, "open": opening, "load": load}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--window", type=int, default=2048, help="of the server")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    print(results := jobs[args.job](args))
    save_results(f"store-{args.job}", {"threads": torch.get_num_threads(), **results}, args.results)


if __name__ == "__main__":
    main()
