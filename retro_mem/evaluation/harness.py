"""The model `retro-mem` for lm-evaluation-harness. Importing this module registers it."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import regex

from retro_mem.errors import needs_extra
from retro_mem.lm.engine import row
from retro_mem.lm.live.stream import LiveStream
from retro_mem.lm.live.tiers import Tiers
from retro_mem.lm.scope import Scope
from retro_mem.lm.writing import Sampling, Writer
from retro_mem.memory import Memory
from retro_mem.progress import progress_bar
from retro_mem.storage.manifest import Manifest

with needs_extra("eval harness", "lm-eval"):
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs

_MAX_NEW_TOKENS = 256


@register_model("retro-mem")
class RetroMemLM(TemplateLM):
    """Each request is a stream of its own, of any length and never truncated. `store`, if given, is only read.

    `pretrained` is the model, and `tiers` are the fields of `Tiers`. The harness's batch sizes are ignored.
    """

    backend = "causal"

    def __init__(
        self,
        pretrained: Any = None,
        store: str | os.PathLike[str] | None = None,
        *,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        window: int | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        **tiers: Any,
    ) -> None:
        super().__init__()
        self._tiers = Tiers.named(tiers)
        if store is None:
            self._folder = tempfile.TemporaryDirectory()
            path = Path(self._folder.name) / "empty"
        else:
            Manifest.read(path := Path(store).expanduser())
        device = None if device == "cuda:0" else device  # the harness's default, even with no GPU
        memory = Memory(path, pretrained, tokenizer=tokenizer, device=device, dtype=dtype, window=window)
        self._engine, self._scope = memory._engine, Scope(memory._store)
        self.tokenizer = self._engine.tokenizer

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self._engine.record.name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """The harness hands over prompts with their chat template applied, so special tokens count as such."""
        ids, lead = self.tokenizer.encode(string, add_special_tokens=False, verbose=False), self._engine.template.lead
        return list(ids if add_special_tokens is False or ids[: len(lead)] == lead else lead + ids)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._each("loglikelihood", [(pair, ids) for pair, *ids in requests], lambda ids: self._score(*ids))

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        def score(text: str) -> float:
            return self._score([self.prefix_token_id], self.tok_encode(text, add_special_tokens=False))[0]

        return self._each("loglikelihood_rolling", [(request.args, request.args[0]) for request in requests], score)

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        jobs = [(request.args, request.args[:2]) for request in requests]
        return self._each("generate_until", jobs, lambda job: self._generate(*job))

    def _each(self, kind: str, jobs: list[tuple[Any, Any]], work: Any) -> list[Any]:
        """Each result goes to the harness's cache as it comes, so that a run can resume."""
        results = []
        with progress_bar(kind, len(jobs), True, "requests") as advance:
            for key, job in jobs:
                results.append(work(job))
                self.cache_hook.add_partial(kind, key, results[-1])
                advance(1)
        return results

    def _started(self, context: list[int]) -> tuple[LiveStream, list[int]]:
        stream = LiveStream(self._engine, self._scope, self._tiers, progress=True)
        return stream, stream.prepare(context or [self.prefix_token_id])

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """The continuation's log probability, and whether greedy decoding would have written it."""
        total, greedy, done = 0.0, True, 0
        if continuation:
            stream, rest = self._started(context)
            for output in stream.outputs(row(rest + continuation[:-1]), len(continuation)):
                if output.logits is not None:
                    chances = output.logits[0].float().log_softmax(-1)
                    targets = row(continuation[done : (done := done + len(chances))]).T.to(chances.device)
                    total += float(chances.gather(1, targets).sum())
                    greedy &= bool((chances.argmax(1) == targets[:, 0]).all())
        return total, greedy

    def _generate(self, context: str, options: dict[str, Any]) -> str:
        options = normalize_gen_kwargs(options, _MAX_NEW_TOKENS)
        temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
        shape = (options.get("top_k") or None, options.get("top_p")) if temperature else (None, None)
        stops = "|".join(regex.escape(stop) for stop in options["until"] if stop)
        writer = Writer(None, reply=False, ending=regex.compile(stops) if stops else None)
        stream, rest = self._started(self.tok_encode(context))
        return writer.write(self._engine, stream, rest, Sampling(options["max_gen_toks"], temperature, *shape))
