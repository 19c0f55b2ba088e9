"""Reads 16k tokens of CPython's help topics in one process, and answers from disk in another."""

import shlex
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS = 68_000  # about 16k tokens, which is twice the model's context
QUESTION = "Which exception does division by zero raise?"


def run(*args, folder):
    print("\n$", shlex.join(["retro-mem", *args]), flush=True)
    subprocess.run([sys.executable, "-m", "retro_mem", *args], cwd=folder, check=True)


def main():
    with TemporaryDirectory() as folder:
        text = "\n".join(topics[name] for name in sorted(topics))[:CHARACTERS]
        (Path(folder) / "python.txt").write_text(text, encoding="utf-8")
        run("add", "demo.mem", "python.txt", "--id", "python-help", "-m", MODEL, folder=folder)
        run("ask", "demo.mem", QUESTION, folder=folder)


if __name__ == "__main__":
    main()
