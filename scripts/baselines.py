"""BM25, MiniLM and their fusion, over passages of 128 tokens that start every 64."""

import bm25s
import numpy as np
import Stemmer
import torch
from transformers import AutoModel, AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Baselines:
    def __init__(self, text, token_starts):
        tokens = len(token_starts) - 1
        self.ranges = [
            (int(token_starts[a]), int(token_starts[min(a + 128, tokens)])) for a in range(0, tokens - 64, 64)
        ]
        self.texts = [text[start:end] for start, end in self.ranges]
        self._stemmer = Stemmer.Stemmer("english")
        self._bm25 = bm25s.BM25()
        self._bm25.index(self._terms(self.texts), show_progress=False)

    def bm25(self, question):
        terms = self._terms([question])[0]
        return self._bm25.get_scores(terms) if terms else np.zeros(len(self.texts))

    def all_scores(self, questions):
        """[questions, passages] for each method. Fusion is the sum of z-scores."""
        lexical = np.array([self.bm25(question) for question in questions])
        embeddings = _embed(questions + self.texts)
        dense = embeddings[: len(questions)] @ embeddings[len(questions) :].T
        fused = sum((s - s.mean(1, keepdims=True)) / (s.std(1, keepdims=True) + 1e-9) for s in (lexical, dense))
        return {"BM25": lexical, "MiniLM": dense, "BM25 + MiniLM": fused}

    def _terms(self, texts):
        return bm25s.tokenize(texts, stopwords="en", stemmer=self._stemmer, return_ids=False, show_progress=False)


def best_passages(scores, k, overlap):
    """The numbers of the best k. Without `overlap`, one that shares a block with a better one is passed over."""
    chosen = []
    for number in np.argsort(-scores, kind="stable"):
        if overlap or all(abs(number - other) > 1 for other in chosen):
            chosen.append(number)
            if len(chosen) == k:
                break
    return chosen


@torch.inference_mode()
def _embed(texts):
    tokenizer, model, parts = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM), []
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
        parts.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(parts)).numpy()
