"""Checks a request and builds its sequence. Nothing that passes here can harm the engine.

It touches no engine state, so any thread may call it: compiling a grammar delays no step.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tokenwire.errors import RequestError
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.models import Pooling
from tokenwire_backend.request import Request, SamplingParams
from tokenwire_backend.sampling.custom import Custom
from tokenwire_backend.sampling.draws import pack_draw
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.processors import BadWords, LogitBias, MinTokens, Penalties, Processor
from tokenwire_backend.sequence import Sequence

_RANGES = {
    "max_tokens": (0, 2**31),
    "min_tokens": (0, 2**31),
    "temperature": (0, 1e30),
    "top_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logprobs": (0, 1024),
    "prompt_logprobs": (0, 1024),
}


@dataclass(frozen=True)
class Intake:
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    adapters: tuple[str, ...]
    pooling: Pooling
    can_generate: bool
    grammars: GrammarCompiler
    custom: Mapping[str, type[LogitsProcessor]]

    def is_slow(self, request: Request) -> bool:
        """Whether `prepare` may take long enough to deserve a thread."""
        params = request.params
        return bool(params.grammar or params.logits_processors) or len(request.prompt) + len(request.output) > 8192

    def prepare(self, request: Request) -> Sequence:
        self._check(request)
        params, prompt_len = request.params, len(request.prompt)
        # Under a grammar, ignore_eos puts EOS off while anything else is allowed. Once chosen, it is final.
        eos = frozenset() if params.ignore_eos and not params.grammar else self.eos_token_ids
        sequence = Sequence(
            request,
            max_len=prompt_len if request.embed else min(prompt_len + params.max_tokens, self.max_model_len),
            stop_ids=eos.union(params.stop_token_ids),
            adapter=self.adapters.index(request.adapter) if request.adapter else -1,
        )
        if request.embed:
            sequence.unread = range(0 if self.pooling.mode == "mean" else prompt_len - 1, prompt_len)
            return sequence
        if params.prompt_logprobs is not None:
            sequence.unread = range(prompt_len - 1)
        sequence.draw = pack_draw(params)
        sequence.processors = self._processors(request, sequence.stop_ids)
        for processor in sequence.processors:
            for token in request.output:
                processor.advance(token)
        return sequence

    def _processors(self, request: Request, stop_ids: frozenset[int]) -> list[Processor]:
        params = request.params
        processors: list[Processor] = []
        if params.logit_bias:
            processors.append(LogitBias(params.logit_bias))
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            processors.append(Penalties(params, request.prompt))
        for name, kind in self.custom.items():  # in the server's order: a map on the wire has none
            if name in params.logits_processors:
                processors.append(Custom(kind, params.logits_processors[name], request.prompt))
        if params.bad_words:
            processors.append(BadWords(params.bad_words))
        if params.min_tokens:
            processors.append(
                MinTokens(params.min_tokens, stop_ids - self.eos_token_ids if params.grammar else stop_ids)
            )
        if params.grammar:
            no_eos_before = self.max_model_len if params.ignore_eos else params.min_tokens
            processors.append(self.grammars.compile(params.grammar, no_eos_before))
        return processors

    def _check(self, request: Request) -> None:
        params, length = request.params, len(request.prompt) + len(request.output)
        if not request.prompt:
            raise RequestError("the prompt has no tokens", field="prompt")
        if not request.embed and not self.can_generate:
            raise RequestError("this checkpoint has no output head: it can embed, but not generate", field="model")
        generates = not request.embed and params.max_tokens > 0 and not request.output
        if length + generates > self.max_model_len:
            raise RequestError(
                f"the prompt has {length} tokens, which leaves no room in the context of {self.max_model_len}: "
                "shorten it, or raise --max-model-len",
                field="prompt",
            )
        if request.adapter and request.adapter not in self.adapters:
            raise RequestError(f"there is no adapter {request.adapter!r}", field="model")
        self._check_ids("prompt", request.prompt)
        self._check_ids("prompt", request.output)
        self._check_params(params)

    def _check_params(self, params: SamplingParams) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(params, name)
            if value is not None and not low <= value <= high:
                raise RequestError(f"{name} must be from {low:g} to {high:g}, not {value}", field=name)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("logit_bias", params.logit_bias)
        if not all(-100 <= bias <= 100 for bias in params.logit_bias.values()):
            raise RequestError("logit_bias values must be from -100 to 100", field="logit_bias")
        if not all(params.bad_words):
            raise RequestError("bad_words holds a word with no tokens", field="bad_words")
        self._check_ids("bad_words", (token for word in params.bad_words for token in word))
        for name in params.logits_processors:
            if name not in self.custom:
                raise RequestError(
                    f"there is no logits processor {name!r}; --logits-processors loaded {list(self.custom) or 'none'}",
                    field="logits_processors",
                )

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{field} holds the token id {token}; ids are below {self.vocab_size}", field=field)
