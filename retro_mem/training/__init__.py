"""Trains a `RetroMemForCausalLM` on text or on generated recall tasks, through transformers' Trainer."""

from retro_mem.training.plan import Plan
from retro_mem.training.run import train

__all__ = ["Plan", "train"]
