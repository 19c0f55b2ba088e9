"""Trainable parts, and a model made of them. Importing this makes the model known to transformers' Auto classes."""

from retro_mem.nn.cache import RetroMemCache
from retro_mem.nn.config import RetroMemConfig
from retro_mem.nn.layer import RegressionMemory
from retro_mem.nn.model import RetroMemForCausalLM
from retro_mem.nn.optimizer import MixedAdamW
from retro_mem.nn.product_keys import ProductKeyMemory
from retro_mem.nn.rules import RULES, Gates, Rule, make_rule
from retro_mem.nn.tree_layer import TreeMemoryLayer

__all__ = [
    "RULES",
    "Gates",
    "MixedAdamW",
    "ProductKeyMemory",
    "RegressionMemory",
    "RetroMemCache",
    "RetroMemConfig",
    "RetroMemForCausalLM",
    "Rule",
    "TreeMemoryLayer",
    "make_rule",
]
