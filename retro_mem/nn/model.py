"""A causal language model with no attention and no positions, for transformers' `generate` and `Trainer`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, silu
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from retro_mem.errors import InvalidInput
from retro_mem.nn.cache import RetroMemCache
from retro_mem.nn.config import RetroMemConfig
from retro_mem.nn.layer import Past, RegressionMemory
from retro_mem.nn.product_keys import ProductKeyMemory
from retro_mem.nn.rules import make_rule
from retro_mem.nn.tree_layer import TreeMemoryLayer

MEMORY_KINDS: dict[str, Any] = {"tree": TreeMemoryLayer, "product": ProductKeyMemory}
UNSCORED = -100


class GatedMlp(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(dim, 2 * hidden, bias=False), nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        output: Tensor = self.down(silu(gate) * value)
        return output


class Block(nn.Module):
    def __init__(self, config: RetroMemConfig, number: int) -> None:
        super().__init__()
        dim = config.hidden_size
        make_rule(config.rule, 1, 1, **config.rule_options)  # so that no option is taken for one of the layer's
        self.mixer_norm, self.mlp_norm = nn.RMSNorm(dim, eps=1e-6), nn.RMSNorm(dim, eps=1e-6)
        self.mixer = RegressionMemory(
            dim,
            config.num_heads,
            config.rule,
            store=config.store,
            context=config.context,
            k=config.neighbors,
            flush_share=config.flush_share,
            clears_state=config.clears_state,
            pairs_in_ram=config.pairs_in_ram,
            **config.rule_options,
        )
        if number in config.memory_layers:
            slots = config.memory_slots + config.inserted_rows.get(str(number), 0)
            # A stock Trainer can neither clip nor apply sparse gradients.
            self.mlp = MEMORY_KINDS[config.memory_kind](dim, slots, **{"sparse": False, **config.memory_options})
        else:
            self.mlp = GatedMlp(dim, config.intermediate_size)

    def forward(self, x: Tensor, past: Past) -> tuple[Tensor, Past]:
        mixed, past = self.mixer(self.mixer_norm(x), past)
        x = x + mixed
        return x + self.mlp(self.mlp_norm(x)), past


class RetroMemForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = RetroMemConfig
    _tied_weights_keys = {"lm_head.weight": "embeddings.weight"}  # noqa: RUF012
    _no_split_modules = ["Block"]  # noqa: RUF012
    _is_stateful = True

    def __init__(self, config: RetroMemConfig) -> None:
        super().__init__(config)
        if config.memory_kind not in MEMORY_KINDS:
            raise InvalidInput(f"A memory layer is {' or '.join(MEMORY_KINDS)}, not {config.memory_kind!r}.")
        if not set(config.memory_layers) <= set(range(config.num_hidden_layers)):
            raise InvalidInput(f"memory_layers must be from 0 to {config.num_hidden_layers - 1}.")
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config, number) for number in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Each part knows its own start. One that has anything from a checkpoint is left alone."""
        if any(getattr(part, "_is_hf_initialized", False) for part in module.parameters()):
            return
        if module in (self.embeddings, self.lm_head):
            nn.init.normal_(module.weight, std=self.config.hidden_size**-0.5)
        elif callable(reset := getattr(module, "reset_parameters", None)) and list(module.parameters()):
            reset()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.embeddings = embeddings

    def save_pretrained(self, *args: Any, **options: Any) -> Any:
        tables = {number: self.blocks[number].get_parameter("mlp.values") for number in self.config.memory_layers}
        self.config.inserted_rows = {str(n): len(table) - self.config.memory_slots for n, table in tables.items()}
        return super().save_pretrained(*args, **options)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        cache: RetroMemCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        loss_only: bool = False,
        **options: Any,
    ) -> Any:
        """With `loss_only`, logits are computed only where there is a label, and are not returned."""
        x = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        keeps = cache is not None or (labels is None and not self.training if use_cache is None else use_cache)
        cache = RetroMemCache(len(self.blocks)) if cache is None else cache
        real = None if attention_mask is None else attention_mask[:, -x.shape[1] :].bool()
        # Padding at the end harms nothing before it, unless the sequence goes on.
        padded = real is not None and not (real.all() if keeps else (real[:, :-1] >= real[:, 1:]).all())
        hidden = self.norm(self._by_row(x, real, cache) if padded or cache.rows else self._through(x, cache))
        cache.seen += x.shape[1]

        loss = logits = None
        if not loss_only:
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = self.lm_head(hidden if labels is not None else hidden[:, kept])
        if labels is not None:
            scored = (targets := labels[:, 1:].to(hidden.device)) != UNSCORED
            guesses = self.lm_head(hidden[:, :-1][scored]) if logits is None else logits[:, :-1][scored]
            count = options.get("num_items_in_batch")
            loss = cross_entropy(guesses.float(), targets[scored], reduction="sum")
            loss = loss / (scored.sum().clamp(min=1) if count is None else count)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache if keeps else None)
        return output.to_tuple() if options.get("return_dict") is False else output

    def _through(self, x: Tensor, cache: RetroMemCache) -> Tensor:
        for number, block in enumerate(self.blocks):
            x, cache.pasts[number] = block(x, cache.pasts[number])
        return x

    def _by_row(self, x: Tensor, real: Tensor | None, cache: RetroMemCache) -> Tensor:
        hidden = torch.zeros_like(x)
        for row, own in enumerate(cache.split(len(x))):
            places = slice(None) if real is None else real[row]
            if len(tokens := x[row, places]):
                hidden[row, places] = self._through(tokens[None], own)[0].to(x.dtype)
        return hidden


AutoConfig.register(RetroMemConfig.model_type, RetroMemConfig, exist_ok=True)
AutoModelForCausalLM.register(RetroMemConfig, RetroMemForCausalLM, exist_ok=True)
