"""What the benchmarks share: where results go, what they ran on, and how to time and serve."""

import json
import platform
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"200k": 200_000, "1M": 1_000_000}
RESULTS = Path(__file__).parent.parent / "docs" / "results"


def save_results(name, results, folder=RESULTS, packages=("torch", "transformers", "numba")):
    cpu = torch.cpu.get_capabilities()
    machine = {
        "cpu": cpu["cpu_name"],
        "cores": cpu["num_logical_cores"],
        "features": [name for name in ("avx2", "avx512_vnni", "avx512_bf16", "neon") if cpu.get(name)],
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps({"machine": machine, **results}, indent=1) + "\n")


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def anonymous_mb(pid):
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return found and int(found[1]) * 1024 / 1e6


@contextmanager
def served(store, *options):
    """The command on a free port of loopback. Yields its URL and its process's id."""
    command = [sys.executable, "-m", "retro_mem", "serve", store, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1], server.pid
        finally:
            server.terminate()


def byte_tokenizer():
    """A token for each byte. It needs no download."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)
