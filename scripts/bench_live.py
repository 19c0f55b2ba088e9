"""The live stream: each tier's gain, a whole book, kNN-LM, the speed of decoding, and a long chat.

python scripts/bench_live.py DATA STORES tiers|book|knn|speed|chat

DATA holds books/ and wikitext-2/. The large stores are made in STORES once, and an interrupted one is resumed.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from common import RESULTS, SMALL_MODEL, anonymous_mb, save_results

from retro_mem import Document, Memory, read_file
from retro_mem.evaluation.tiers import full_losses
from retro_mem.indexers.tuning import EXACT
from retro_mem.lm.engine import row
from retro_mem.lm.live.generating import plain_ids
from retro_mem.lm.live.scoring import losses
from retro_mem.lm.live.state_fit import state_fit
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.scope import Scope

WINDOW, STRETCH = 256, 8192
TIERS = "state", "recall", "knn"
DISTILGPT2 = "distilbert/distilgpt2"
# Model-written: what is told, what corrects it, the question, and the answer.
TOLD = [
    ("My cat is called Biscuit.", None, "What is my cat called?", "Biscuit"),
    ("My sister lives in Trondheim.", None, "Where does my sister live?", "Trondheim"),
    ("I am allergic to hazelnuts.", None, "What am I allergic to?", "hazelnut"),
    ("Our project's codename is Bluefin.", None, "What is the codename of our project?", "Bluefin"),
    (
        "My gym locker is number 212.",
        "I was wrong before, my gym locker is number 348.",
        "Which gym locker is mine?",
        "348",
    ),
    (
        "The dentist appointment is on Tuesday.",
        "The dentist appointment has moved to Friday.",
        "When is the dentist appointment?",
        "Friday",
    ),
    ("My manager is Priya.", "Correction: my manager is Tomas.", "Who is my manager?", "Tomas"),
    ("I drive a green Volvo.", "I sold the Volvo, and now I drive a red Mazda.", "What car do I drive?", "Mazda"),
]


def only(*names):
    return {name: name in names for name in TIERS}


@contextmanager
def empty_memory(model=SMALL_MODEL, **options):
    with tempfile.TemporaryDirectory() as folder, Memory(Path(folder) / "store", model, **options) as memory:
        yield memory


def scored(memory, ids, **tiers):
    return losses(LiveStream(memory._engine, Scope(memory._store), Tiers(**tiers), progress=False), row(ids))


def loss_of(memory, ids, start=0, **tiers):
    return float(torch.cat(list(scored(memory, ids, **tiers)))[start:].mean())


def book(data, number):
    return read_file(data / "books" / f"{number}.txt").text


def in_parts(text, name, characters=400_000):
    """As documents that end with a line, so that a long build can be resumed."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + characters) + 1 or len(text)
        yield Document(text[start:end], f"{name}-{start}")
        start = end


def fill(memory, documents, tokens):
    for document in documents:
        if tokens is None or memory.info()["tokens"] < tokens:
            memory.add_all([document])


def tiers(args):
    """Tokens past the first window count. The stretches are spread evenly through each text."""
    texts = {"book": book(args.data, 14263), "wikitext": read_file(args.data / "wikitext-2" / "wiki.test.raw").text}
    variants, results = [(), ("state",), ("recall",), ("knn",), TIERS], {}
    with empty_memory(window=WINDOW) as memory:
        start = time.perf_counter()
        state_fit(memory._engine, progress=False, force=True)
        results["state_fit_s"] = round(time.perf_counter() - start)
        for name, text in texts.items():
            ids = plain_ids(memory._engine, text)
            stretches = [ids[len(ids) * (n + 1) // (args.stretches + 1) :][:STRETCH] for n in range(args.stretches)]
            full = np.mean([torch.cat(list(full_losses(memory._engine, part)))[WINDOW:].mean() for part in stretches])
            found = {v: np.mean([loss_of(memory, part, WINDOW, **only(*v)) for part in stretches]) for v in variants}
            results[name] = {"full attention": round(math.exp(full), 2)} | {
                " + ".join(("window", *variant)): {
                    "perplexity": round(math.exp(loss), 2),
                    "gap_closed": round(float((found[()] - loss) / (found[()] - full)), 3),
                }
                for variant, loss in found.items()
            }
            print(name, results[name], flush=True)
    return results


def whole_book(args):
    """The two streams take turns, so that the window-only one shows what the machine's own pace was."""
    tenths = []
    with empty_memory(window=WINDOW) as memory:
        ids = plain_ids(memory._engine, book(args.data, 18304))[:200_001]
        loss_of(memory, ids[: 2 * WINDOW])  # loads the fits and the kernels
        streams = {"all": scored(memory, ids), "window": scored(memory, ids, **only())}
        done = dict.fromkeys(streams, 0)
        for tenth in range(1, 11):
            before = dict(done)
            sums, seconds, ram_mb = dict.fromkeys(streams, 0), dict.fromkeys(streams, 0), []
            while min(done.values()) < tenth * (len(ids) - 1) // 10:
                name, start = min(done, key=done.get), time.perf_counter()
                part = next(streams[name])
                seconds[name] += time.perf_counter() - start
                done[name], sums[name] = done[name] + len(part), sums[name] + float(part.sum())
                ram_mb.append(anonymous_mb("self"))
            counts = {name: done[name] - before[name] for name in streams}
            tenths.append(
                {
                    "perplexity": {name: round(math.exp(sums[name] / counts[name]), 2) for name in streams},
                    "ms_a_token": {name: round(1000 * seconds[name] / counts[name], 2) for name in streams},
                    "mean_ram_mb": round(float(np.mean(ram_mb))),
                }
            )
            print(tenths[-1], flush=True)
    return {"tokens": len(ids) - 1, "tenths": tenths}


def knn(args):
    """The exact search is of the same keys, through the same code."""
    train, test = (read_file(args.data / "wikitext-2" / f"{split}.txt").text for split in ("train", "test"))
    with Memory(args.stores / "wikitext-2.mem", DISTILGPT2) as memory:
        fill(memory, in_parts(train, "train"), args.store_tokens)
        ids = plain_ids(memory._engine, test)[: args.text_tokens]
        found = {"alone": loss_of(memory, ids, **only()), "knn": loss_of(memory, ids, **only("knn"))}
        found["first_8k_tree"] = loss_of(memory, ids[:STRETCH], **only("knn"))
        index = memory._store.read(lambda snapshot: snapshot.indexes.hidden)
        index._effort, index._efforts = EXACT, {}
        found["first_8k_exact"] = loss_of(memory, ids[:STRETCH], **only("knn"))
        stored = memory.info()["tokens"]
        # Pieces that fit the window flush nothing, so only the store acts on them.
        pieces = np.array(start := ids[: 8 * 1000]).reshape(8, -1)
    with Memory(args.stores / "wikitext-2.mem") as related, empty_memory(DISTILGPT2) as other:
        found["start_no_store"] = loss_of(other, start, **only("knn"))
        found["pieces_alone"] = np.mean([loss_of(other, piece, **only()) for piece in pieces])
        found["pieces_knn"] = np.mean([loss_of(related, piece, **only("knn")) for piece in pieces])
        other.add(book(args.data, 3261)[:120_000])
        found["start_unrelated"] = loss_of(other, start, **only("knn"))
        found["pieces_unrelated"] = np.mean([loss_of(other, piece, **only("knn")) for piece in pieces])
    perplexities = {name: round(math.exp(loss), 3) for name, loss in found.items()}
    return {"store_tokens": stored, "text_tokens": len(ids), "perplexity": perplexities}


class Clock:
    """A streamer that notes when each token came."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        """`times` then holds the start, the prompt, and each token."""


def speed(args):
    """Ours reads an 8k prompt, so its window is full. Its 256 tokens include two resets and two recalls."""
    with Memory(args.store or args.stores / "books.mem", SMALL_MODEL) as memory:
        engine, text = memory._engine, book(args.data, 14263)
        for number in ("2600-0", "2701-0"):
            fill(memory, in_parts(book(args.data, number), number, 100_000), args.store_tokens or 1_000_000)
        ids = row(plain_ids(engine, text[50_000:100_000])[: STRETCH - 256])
        memory.add(engine.encoder.text(ids[0].tolist()), id="asked")

        def decode(prompt, tokens):
            options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "streamer": (clock := Clock())}
            engine.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
            return clock.times[2] - clock.times[0], (tokens - 1) / (clock.times[-1] - clock.times[2])

        rates, (prefill_s, at_8k) = {"stock_1k": [], "ours": []}, decode(ids, 48)
        for _ in range(2):
            rates["stock_1k"].append(round(decode(ids[:, :896], 257)[1], 1))
            with memory.attach():
                rates["ours"].append(round(decode(ids, 257)[1], 1))
        first = []
        for question in ["Who is Katrine?", "Where does Frank live?", "What did her father do?", "Who sang?"] * 2:
            start = time.perf_counter()
            memory.ask(question, max_new_tokens=1, documents="asked" if len(first) >= 4 else None)
            first.append(time.perf_counter() - start)
        return {
            "store_tokens": memory.info()["tokens"],
            "tokens_per_s": {**rates, "stock_8k": round(at_8k, 1)},
            "stock_prefill_s": round(prefill_s, 1),
            "first_token_s": [round(seconds, 2) for seconds in first],
        }


def chat(args):
    """The other talk is a book, pasted in turns of about 1,000 tokens. The corrections come halfway."""
    text = " ".join(book(args.data, 3261)[20_000:].split())
    with empty_memory() as memory:
        talk, at = memory.chat(), 0
        for column, tokens in enumerate((25_000, 50_500)):
            for told in filter(None, (facts[column] for facts in TOLD)):
                talk.say(told, max_new_tokens=24)
            while memory.info()["tokens"] < tokens:
                talk.say(text[at : (at := at + 4400)], max_new_tokens=8)
        command = [sys.executable, "-m", "retro_mem", "chat", memory._store.path, "--json", "--max-new-tokens", "32"]
        tokens, questions = memory.info()["tokens"], "\n".join(question for _, _, question, _ in TOLD)
        lines = subprocess.run(command, input=questions, text=True, capture_output=True, check=True).stdout
    replies = [
        {
            "corrected": bool(correction),
            "recalled": any(expected in source["text"] for source in reply["sources"]),
            "right": expected in reply["answer"],
            "answer": reply["answer"],
        }
        for (_, correction, _, expected), reply in zip(TOLD, map(json.loads, lines.splitlines()), strict=True)
    ]
    return {"tokens": tokens, "replies": replies}


def main():
    jobs = {"tiers": tiers, "book": whole_book, "knn": knn, "speed": speed, "chat": chat}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("stores", type=Path)
    parser.add_argument("jobs", choices=jobs, nargs="+")
    parser.add_argument("--store-tokens", type=int, help="for knn (default: all of train) and speed (a million)")
    parser.add_argument("--store", type=Path, help="for speed: one that has been filled already, and may be added to")
    parser.add_argument("--text-tokens", type=int, help="for knn (default: all of test)")
    parser.add_argument("--stretches", type=int, default=1, help="of each text, for tiers")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    for name in args.jobs:
        results = jobs[name](args)
        print(*results.items(), sep="\n", flush=True)
        save_results(f"live-{name}", {"threads": torch.get_num_threads(), **results}, args.results)


if __name__ == "__main__":
    main()
