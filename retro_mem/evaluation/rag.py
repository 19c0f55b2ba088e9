"""Retrieval as it is usually done: chunks of whole paragraphs, ranked by BM25, by embeddings, or by both."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property

import bm25s
import numpy as np
import Stemmer
import torch
from transformers import AutoModel, AutoTokenizer

from retro_mem.evaluation.questions import Range
from retro_mem.kernels.jit import Array
from retro_mem.lm.loading import pretrained
from retro_mem.lm.passages import PARAGRAPH, ROUNDING_TOKENS, SENTENCE
from retro_mem.storage.contents import PASSAGE_TOKENS

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CHUNK_TOKENS = PASSAGE_TOKENS + 2 * ROUNDING_TOKENS  # the most that a passage of the memory's can have
RETRIEVERS = {"bm25": ("lexical",), "dense": ("dense",), "fused": ("lexical", "dense")}
_SHORTEST_TOKENS = 64
_TERM = r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]{2,}|\d"

Scorer = Callable[[str], Array]


def chunks_of(text: str, starts: Array) -> list[Range]:
    """A short paragraph takes in the next. A long one is cut into about equal parts, where a sentence ends."""
    paragraphs, sentences = (
        np.array([*(match.end() for match in pattern.finditer(text)), len(text)]) for pattern in (PARAGRAPH, SENTENCE)
    )
    chunks, start, tokens = [], 0, len(starts) - 1
    while start < len(text):
        first = int(starts.searchsorted(start, "right")) - 1
        least, most = (int(starts[min(first + count, tokens)]) for count in (_SHORTEST_TOKENS, CHUNK_TOKENS))
        end = int(paragraphs[paragraphs.searchsorted(least)])
        if end > most:
            near = sentences[sentences.searchsorted(least) : sentences.searchsorted(most, "right")]
            aim = start + (end - start) // -(-(end - start) // max(1, most - start))
            end = int(near[np.abs(near - aim).argmin()]) if len(near) else max(most, start + 1)
        if body := text[start:end].rstrip():
            chunks.append((start, start + len(body)))
        start = end
    return chunks


class Embedder:
    """Mean-pooled, as sentence-transformers' models are."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._tokenizer = pretrained(AutoTokenizer, name, None)
        self._model = pretrained(AutoModel, name, None, dtype=torch.float32).to(device)

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> Array:
        order, parts = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), 32):
            some = [texts[number] for number in order[start : start + 32]]
            batch = self._tokenizer(some, padding=True, truncation=True, return_tensors="pt").to(self._model.device)
            parts.append((self._model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(parts)).cpu().numpy()[order.argsort()]


class Chunks:
    """One text's chunks, with the indexes that the retrievers share."""

    def __init__(self, text: str, cut: Callable[[], list[Range]], embedder: Callable[[], Embedder]) -> None:
        self._text, self._cut, self._embedder = text, cut, embedder
        self._scorers: dict[str, tuple[Scorer, float]] = {}

    @cached_property
    def ranges(self) -> list[Range]:
        return self._cut()

    def build(self, retriever: str) -> float:
        """Returns the seconds that its indexes took, whenever they were built."""
        texts = [self._text[start:end] for start, end in self.ranges]
        for kind in set(RETRIEVERS[retriever]) - self._scorers.keys():
            embedder, start = self._embedder() if kind == "dense" else None, time.perf_counter()
            self._scorers[kind] = _dense(embedder, texts) if embedder else _lexical(texts), time.perf_counter() - start
        return sum(self._scorers[kind][1] for kind in RETRIEVERS[retriever])

    def best(self, retriever: str, question: str, k: int) -> list[Range]:
        """Fusion is the sum of z-scores."""
        scores = [self._scorers[kind][0](question) for kind in RETRIEVERS[retriever]]
        fused = np.sum([(part - part.mean()) / (part.std() + 1e-9) for part in scores], axis=0)
        return [self.ranges[number] for number in np.argsort(-fused, kind="stable")[:k]]


def _lexical(texts: list[str]) -> Scorer:
    options = {"token_pattern": _TERM, "stopwords": "en", "stemmer": Stemmer.Stemmer("english")}

    def terms(texts: list[str]) -> list[list[str]]:
        return [found or [""] for found in bm25s.tokenize(texts, return_ids=False, show_progress=False, **options)]

    index = bm25s.BM25()
    index.index(terms(texts), show_progress=False)
    return lambda question: index.get_scores(terms([question])[0])


def _dense(embedder: Embedder, texts: list[str]) -> Scorer:
    vectors = embedder(texts)
    return lambda question: vectors @ embedder([question])[0]
