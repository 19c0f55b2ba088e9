"""Long-document QA, needles in a haystack and perplexity, each beside its baselines."""

from retro_mem.evaluation.evaluator import Evaluator
from retro_mem.evaluation.report import Report

__all__ = ["Evaluator", "Report"]
