"""Times each feature through each interface, beside its floor, on a small and a large input.

python scripts/bench_features.py TEXT LARGE_STORE [--only python http cli]

LARGE_STORE is copied, and should be about other texts. A floor is the stock model doing the same reading and writing,
a process that also loads that model, or a process that reads or copies the store's files.
"""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from common import RESULTS, SMALL_MODEL, save_results, served, timed

from retro_mem import Memory, read_file
from retro_mem.lm.engine import row

NEW_TOKENS = 32
QUESTIONS = ["Which city did the travellers reach by train?", "What did the hotel's waiter bring them for breakfast?"]
CHARACTERS = {"small": 300, "large": 12_000}  # of a document, a prompt or a message
BARE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, dtype, new = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, local_files_only=True)
ids = AutoTokenizer.from_pretrained(name, local_files_only=True)(sys.stdin.read(), return_tensors="pt").input_ids
with torch.inference_mode():
    if int(new):
        model.generate(ids, min_new_tokens=int(new), max_new_tokens=int(new))
    else:
        [model.base_model(part) for part in ids.split(512, 1)]
"""
DISK = "import sys, pathlib; [p.read_bytes() for p in pathlib.Path(sys.argv[1]).rglob(sys.argv[2]) if p.is_file()]"


class Bench:
    """Each case makes fresh input, runs ours, and returns its floor, which may depend on what ours wrote."""

    def __init__(self, memory, text, size):
        self.memory, self.engine, self.path = memory, memory._engine, memory._store.path
        self._pieces = (text[start : start + CHARACTERS[size]] for start in itertools.count(30_000, CHARACTERS[size]))
        self._questions = itertools.cycle(QUESTIONS)

    def ids(self, text):
        return row(self.engine.encoder.ids(text))

    def reading(self, text):
        return lambda: [self.engine.model.base_model(part, use_cache=False) for part in self.ids(text).split(512, 1)]

    def writing(self, text, new):
        ids = self.ids(text)
        return lambda: self.engine.model.generate(
            ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new
        )

    def replying(self, text, sources, new):
        """The stock model is handed the passages that ours recalled."""
        return self.writing("\n\n".join([*sources, text]), new)

    def python(self):
        memory = self.memory

        def answered(text, result):
            return self.replying(text, [source.text for source in result.sources[:1]], result.usage.new_tokens)

        def attach(text):
            with memory.attach():
                self.writing(text, NEW_TOKENS)()
            return self.writing(text, NEW_TOKENS)

        def ask(_):
            question = next(self._questions)
            answer = memory.ask(question, max_new_tokens=NEW_TOKENS)
            return self.replying(
                question, [source.text for source in answer.sources], len(self.ids(answer.text)[0]) + 1
            )

        def perplexity(text):
            memory.perplexity(text)
            return lambda: self.engine.model(self.ids(text), labels=self.ids(text))

        chat = memory.chat()
        return {
            "add": lambda text: memory.add(text) and self.reading(text),
            "search": lambda _: memory.search(question := next(self._questions)) and self.reading(question),
            "ask": ask,
            "generate": lambda text: answered(text, memory.generate(text, max_new_tokens=NEW_TOKENS)),
            "chat": lambda text: answered(text, chat.say(text, max_new_tokens=NEW_TOKENS)),
            "perplexity": perplexity,
            "attach": attach,
        }

    def http(self, url):
        import openai

        api = openai.OpenAI(base_url=url, api_key="any")

        def post(path, **body):
            return api.post(path, body=body, cast_to=object)

        def answered(text, path, **body):
            result = post(path, max_tokens=NEW_TOKENS, **body)
            return self.replying(text, [s["text"] for s in result["sources"][:1]], result["usage"]["completion_tokens"])

        return {
            "add": lambda text: post("add", text=text) and self.reading(text),
            "search": lambda _: post("search", query=(question := next(self._questions))) and self.reading(question),
            "generate": lambda text: answered(text, "completions", prompt=text),
            "chat": lambda text: answered(text, "chat/completions", messages=[{"role": "user", "content": text}]),
        }

    def cli(self):
        dtype = str(self.engine.model.dtype).removeprefix("torch.")

        def python(*arguments, text=""):
            subprocess.run(
                [sys.executable, *map(str, arguments)], input=text, text=True, capture_output=True, check=True
            )

        def with_model(name, new, *arguments, asks=False):
            def case(text):
                text = next(self._questions) if asks else " ".join(text.split())
                python(
                    "-m", "retro_mem", name, self.path, *arguments, *["--max-new-tokens", new] * (new > 0), text=text
                )
                return lambda: python("-c", BARE, SMALL_MODEL, dtype, new, text=text)

            return case

        def on_disk(pattern, *arguments):
            def case(_):
                python("-m", "retro_mem", *arguments)
                return lambda: python("-c", DISK, self.path, pattern)

            return case

        def forget(_):
            python("-m", "retro_mem", "forget", self.path, self.memory.documents()[-1].id)
            return lambda: python("-c", "import numba")

        return {
            "add": with_model("add", 0, "-"),
            "search": with_model("search", 0, "-", asks=True),
            "ask": with_model("ask", 8, "-", asks=True),
            "generate": with_model("generate", NEW_TOKENS, "-"),
            "chat": with_model("chat", NEW_TOKENS),
            "--help": on_disk("nothing", "--help"),
            **{name: on_disk("catalog*", name, self.path) for name in ("list", "info")},
            "export": on_disk("data", "export", self.path),
            **{name: on_disk("*", name, self.path) for name in ("verify", "compact")},
            "forget": forget,
        }

    @torch.inference_mode()
    def run(self, cases, rounds):
        """The sums of some rounds, after one that warms up if there are several."""
        figures = {}
        for name, case in cases.items():
            times = []
            for _ in range(rounds):
                floor = []
                times.append((timed(lambda: floor.append(case(next(self._pieces)))), timed(floor[0])))  # noqa: B023
            ours, bare = torch.tensor(times[1:] or times).mean(0).tolist()
            figures[name] = {"seconds": round(ours, 3), "floor": round(bare, 3), "ratio": round(ours / bare, 2)}
            print(name, figures[name], flush=True)
        return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("--only", nargs="+", default=["python", "http", "cli"])
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    text, results = read_file(args.text).text, {}
    for size in CHARACTERS:
        with tempfile.TemporaryDirectory() as folder:
            if size == "large":
                shutil.copytree(args.store, Path(folder) / "store")
            with Memory(Path(folder) / "store", SMALL_MODEL) as memory:
                memory.add(text[10_000:14_000])
                memory.warm_up()
                bench, rounds = Bench(memory, text, size), 5 if size == "small" else 3
                results[size] = found = {"store_tokens": memory.info()["tokens"]}
                print(size, found)
                if "python" in args.only:
                    found["python"] = bench.run(bench.python(), rounds)
                if "http" in args.only:
                    with served(bench.path) as (url, _):
                        found["http"] = bench.run(bench.http(url), rounds)
                if "cli" in args.only:
                    found["cli"] = bench.run(bench.cli(), 1)
    save_results("features", {"threads": torch.get_num_threads(), **results}, args.results)


if __name__ == "__main__":
    main()
