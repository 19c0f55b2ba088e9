"""A long book with 20 planted facts: added by the command with no flags, and searched by a new process.

python scripts/bench_book.py BOOK STORE

Anonymous RAM is read from /proc, so this needs Linux.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import RESULTS, SMALL_MODEL, anonymous_mb, save_results

from retro_mem import Memory, read_file

# The questions reword the facts, and the facts come in look-alike pairs.
FACTS = [
    ("The miller hid his savings inside a hollow {} behind the stable.", "Where did the miller hide his money?"),
    ("The ferryman hid his savings inside a cracked {} under the jetty.", "Where did the ferryman keep his savings?"),
    ("The password for the northern gate was {}.", "What password opened the northern gate?"),
    ("The password for the powder magazine was {}.", "Which password was used at the powder magazine?"),
    ("The old cook called her grey cat {}.", "What was the name of the cook's cat?"),
    ("The young drummer called his lame dog {}.", "What did the drummer name his dog?"),
    ("The bishop's favourite dish was boiled {}.", "What did the bishop most like to eat?"),
    ("The postmaster's favourite drink was warm {}.", "What did the postmaster like to drink?"),
    ("The surgeon marked his instruments with a small {}.", "How did the surgeon mark his instruments?"),
    ("The blacksmith marked his horseshoes with a tiny {}.", "What mark did the blacksmith put on horseshoes?"),
    ("The schoolmaster was born in the village of {}.", "In which village was the schoolmaster born?"),
    ("The midwife was buried in the village of {}.", "Where was the midwife buried?"),
    ("The tailor won a silver {} at the spring fair.", "What prize did the tailor win at the fair?"),
    ("The gardener lost a golden {} at the autumn fair.", "What did the gardener lose at the fair?"),
    ("The first barge to arrive with salt was named {}.", "What was the barge that brought salt called?"),
    ("The last barge to leave with timber was named {}.", "What was the name of the barge carrying timber?"),
    ("The watchmaker owed forty rubles to a man named {}.", "To whom was the watchmaker in debt?"),
    ("The beekeeper lent his wagon to a woman named {}.", "Who borrowed the beekeeper's wagon?"),
    ("The choir rehearsed in secret at the house of {}.", "Where did the choir hold its secret rehearsals?"),
    ("The smugglers met each Friday at the inn of {}.", "Where did the smugglers meet on Fridays?"),
]


def plant(book):
    """The book with a fact after a random sentence in each twentieth of it, and each question with its fact."""
    chooser, pieces, asked, done = random.Random(0), [], [], 0
    for number, (fact, question) in enumerate(chooser.sample(FACTS, len(FACTS))):
        fact = fact.format("".join(chooser.choice("bdkmrtv") + chooser.choice("aeiou") for _ in range(3)))
        place = re.compile(r"\. ").search(book, int((number + 0.9 * chooser.random()) * len(book) / len(FACTS))).end()
        pieces += [book[done:place], fact, " "]
        asked.append((question, fact))
        done = place
    return "".join(pieces) + book[done:], asked


def add(store, text, model):
    """Runs the command, and samples its anonymous RAM against the tokens whose keys it has written."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "book.txt"
        path.write_text(text, encoding="utf-8")
        start, samples = time.perf_counter(), []
        command = [sys.executable, "-m", "retro_mem", "add", store, path, "--model", model, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        while process.poll() is None:
            written = len(list(store.glob("drafts/*/keys-*")))
            if (ram := anonymous_mb(process.pid)) and written:
                samples.append((written, ram))
            time.sleep(0.25)
        tokens = json.loads(process.stdout.read())[0]["tokens"]
    by_token = [(size / max(samples)[0] * tokens, ram) for size, ram in samples]

    def peak(first, last):
        return round(max(ram for token, ram in by_token if first <= token <= last))

    return {
        "tokens": tokens,
        "seconds": round(time.perf_counter() - start),
        "anonymous_mb": {
            "near_80k_tokens": peak(75_000, 85_000),
            "last_10k_tokens": peak(tokens - 10_000, tokens - 1),
            "during_commit": peak(tokens - 1, tokens + 1),
            "end_of_commit": round(samples[-1][1]),
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("store", type=Path, help="if it exists, only the questions are asked")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()

    text, asked = plant(read_file(args.book).text)
    if not args.store.exists():
        save_results(
            "book-add", {"model": args.model, "book": args.book.name, **add(args.store, text, args.model)}, args.results
        )
    with Memory(args.store) as memory:
        memory.ask("Who is there?", max_new_tokens=1)
        start = time.perf_counter()
        sources = [memory.ask(question, max_new_tokens=1).sources[0].text for question, _ in asked]
        results = {
            "first_token_ms": round(1000 * (time.perf_counter() - start) / len(asked)),
            "facts": len(asked),
            "missed_at_rank_1": [
                question for (question, fact), source in zip(asked, sources, strict=True) if fact not in source
            ],
            "size_bytes": memory.info()["size_bytes"],
        }
    print(results)
    save_results("book-ask", results, args.results)


if __name__ == "__main__":
    main()
