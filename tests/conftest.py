import logging
import os

import pytest
import torch

if not torch.cuda.is_available():  # before transformers imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

from click.testing import CliRunner
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from retro_mem import Memory
from retro_mem.cli.main import main

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=12, help="processes that the crash test kills")
    parser.addoption("--images", type=int, default=1, help="disks that the power loss test makes at each sync")


@pytest.fixture(scope="session", autouse=True)
def private_profile_cache(tmp_path_factory):
    """Set after the imports above, which have fixed where the hub keeps its models."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", HF_HOME))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL)


@pytest.fixture(scope="session")
def model():
    return AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)


def tiny_model(family="llama", seed=0, **changes):
    """Random weights, large enough that positions and context matter."""
    shape = {
        "vocab_size": 49152,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**shape, **changes})).eval()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def tiny_memory(tmp_path, tiny_folder):
    with Memory(tmp_path / "store", tiny_folder, dtype="float32") as memory:
        yield memory


@pytest.fixture(scope="session")
def prose():
    from retro_mem.lm.calibration import sample_text

    return sample_text()


@pytest.fixture
def reopen(tiny_memory):
    """Opens or makes a store with the tiny model, which is loaded already."""
    engine = tiny_memory._engine
    return lambda path, **options: Memory(path, engine.model, tokenizer=engine.tokenizer, **options)


@pytest.fixture
def tokens_read(monkeypatch):
    """Grows by each job that the model reads for a store."""
    from retro_mem.lm import reading

    counts, read = [], reading._read_batch

    def counting(engine, manifest, projection, batch, advance):
        read(engine, manifest, projection, batch, advance)
        counts.append(sum(one.job.tokens for one in batch))

    monkeypatch.setattr(reading, "_read_batch", counting)
    return counts


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("retro_mem")
    for name in ("handlers", "propagate"):  # so that the command's logging set-up is undone
        monkeypatch.setattr(log, name, getattr(log, name))
    yield lambda *args, **options: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)
    log.setLevel(logging.NOTSET)


def texts_of(memory):
    return {document.id: memory.text(document.id) for document in memory.documents()}


def keys_of(memory, id):
    """What the indexes hold for a document."""
    record = memory._store.record(id)
    return memory._store.read(lambda store: store.indexes.keys(record, record.addresses))


def files_of(folder):
    """The bytes of every file, apart from the notes beside the catalog."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".lmdb-" not in path.name}
