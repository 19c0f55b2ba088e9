"""The shape of a `RetroMemForCausalLM`."""

from typing import Any

from transformers import PreTrainedConfig


class RetroMemConfig(PreTrainedConfig):
    """`rule` to `pairs_in_ram` are the arguments of `RegressionMemory`.

    The blocks numbered in `memory_layers` have a memory layer, "tree" or "product", in place of their MLP.
    `memory_options` are its other arguments.
    """

    model_type = "retro_mem"
    keys_to_ignore_at_inference = ("cache",)

    def __init__(
        self,
        vocab_size: int = 8192,
        hidden_size: int = 128,
        num_hidden_layers: int = 2,
        num_heads: int = 4,
        intermediate_size: int | None = None,
        rule: str = "gated-delta",
        rule_options: dict[str, Any] | None = None,
        store: str | None = "gate",
        context: int = 64,
        neighbors: int = 4,
        flush_share: float = 1.0,
        clears_state: bool = False,
        pairs_in_ram: int = 8192,
        memory_layers: list[int] | None = None,
        memory_kind: str = "tree",
        memory_slots: int = 65_536,
        memory_options: dict[str, Any] | None = None,
        inserted_rows: dict[str, int] | None = None,
        tie_word_embeddings: bool = True,
        **options: Any,
    ) -> None:
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        self.num_heads, self.intermediate_size = num_heads, intermediate_size or 2 * hidden_size
        self.rule, self.rule_options = rule, rule_options or {}
        self.store, self.context, self.neighbors, self.flush_share = store, context, neighbors, flush_share
        self.clears_state, self.pairs_in_ram = clears_state, pairs_in_ram
        self.memory_layers, self.memory_kind, self.memory_slots = memory_layers or [], memory_kind, memory_slots
        self.memory_options = memory_options or {}
        self.inserted_rows = inserted_rows or {}  # by block: how far inserts had lengthened its tables when saved
        self.tie_word_embeddings = tie_word_embeddings
        super().__init__(**options)
