"""Checks a request and builds its sequence. A request that passes here cannot harm the engine.

It touches no engine state, so any thread may call it, and compiling a grammar delays no step.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenwire.errors import RequestError
from tokenwire_backend.engine.adapter_registry import AdapterRegistry
from tokenwire_backend.engine.prompt_images import ImageTraits, PromptImages
from tokenwire_backend.engine.request import EngineRequest, SamplingParams, Task
from tokenwire_backend.engine.sequence import Sequence

if TYPE_CHECKING:
    from tokenwire_backend.models.pooling import PoolingConfig
    from tokenwire_backend.sampling.setup import SamplingSetup
    from tokenwire_backend.weights.loaded_adapter import LoadedAdapter

_LARGE_REQUEST = 8192  # token ids, in prompts and settings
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
class InputProcessor:
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    adapters: AdapterRegistry
    tasks: frozenset[Task]  # what the checkpoint can do
    pooling: PoolingConfig
    sampling: SamplingSetup
    image_traits: ImageTraits | None = None  # if the model reads images
    has_token_types: bool = False

    def is_slow(self, choices: list[EngineRequest]) -> bool:
        """Whether `prepare_choices` may take so long that it should run on another thread."""
        params = choices[0].params
        size = sum(len(each.prompt) + len(each.output) for each in choices)
        size += len(params.logit_bias) + sum(map(len, params.bad_words))
        return bool(params.grammar or params.logits_processors) or size > _LARGE_REQUEST

    def prepare(self, request: EngineRequest) -> Sequence:
        return self.prepare_choices([request])[0]

    def prepare_choices(self, choices: list[EngineRequest]) -> list[Sequence]:
        """A request's choices differ only in their ids, seeds, outputs and prompt logprobs, and share the rest."""
        self._check(choices[0])
        adapter = self._adapter_of(choices[0])
        for request in choices:
            self._check_length(request)
            self._check_ids("prompt", request.output)
        sequences = [self._sequence(request, adapter) for request in choices]
        images = None
        if choices[0].images and self.image_traits:
            images = PromptImages(choices[0].prompt, choices[0].images, self.image_traits)
        for sequence in sequences:
            sequence.prompt_hashes, sequence.images = sequences[0].prompt_hashes, images
        if choices[0].task == "generate":
            self.sampling.apply(sequences, self.eos_token_ids, self.vocab_size)
        return sequences

    def _sequence(self, request: EngineRequest, adapter: LoadedAdapter | None) -> Sequence:
        params, prompt_len = request.params, len(request.prompt)
        if request.task == "pool":
            sequence = Sequence(request, max_len=prompt_len, stop_ids=frozenset(), adapter=adapter)
            sequence.hidden_positions = self.pooling.positions(prompt_len, max(request.instruction_tokens, 0))
            if self.has_token_types and 0 < request.second_segment < prompt_len:
                sequence.second_segment = request.second_segment
            return sequence

        # Under a grammar, EOS always ends the reply. There `ignore_eos` bans EOS until nothing else is allowed.
        eos = frozenset() if params.ignore_eos and not params.grammar else self.eos_token_ids
        max_len = min(prompt_len + params.max_tokens, self.max_model_len)
        sequence = Sequence(request, max_len=max_len, stop_ids=eos.union(params.stop_token_ids), adapter=adapter)
        if params.prompt_logprobs is not None:
            sequence.hidden_positions = range(prompt_len - 1)
        return sequence

    def _adapter_of(self, request: EngineRequest) -> LoadedAdapter | None:
        adapter = self.adapters.find(request.adapter, request.adapter_digest)
        if request.adapter and adapter is None:
            raise RequestError(f"there is no adapter {request.adapter!r}", field="model")
        return adapter

    def _check(self, request: EngineRequest) -> None:
        if not request.prompt:
            raise RequestError("the prompt has no tokens", field="prompt")
        if request.task not in self.tasks:
            raise RequestError("this checkpoint has no output head: it can embed, but not generate", field="model")
        self._check_ids("prompt", request.prompt)
        self._check_params(request.params)

    def _check_length(self, request: EngineRequest) -> None:
        params, length = request.params, len(request.prompt) + len(request.output)
        needs_a_slot = request.task == "generate" and params.max_tokens > 0 and not request.output
        if length + needs_a_slot > self.max_model_len:
            raise RequestError(
                f"the prompt has {length} tokens, which leaves no room in the context of {self.max_model_len}: "
                "shorten it, or raise --max-model-len",
                field="prompt",
            )

    def _check_params(self, params: SamplingParams) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(params, name)
            if value is not None and not low <= value <= high:
                raise RequestError(f"{name} must be from {low:g} to {high:g}, not {value}", field=name)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("allowed_token_ids", params.allowed_token_ids)
        self._check_ids("logprob_token_ids", params.logprob_token_ids)
        self._check_ids("logit_bias", params.logit_bias)
        if not all(-100 <= bias <= 100 for bias in params.logit_bias.values()):
            raise RequestError("logit_bias values must be from -100 to 100", field="logit_bias")
        if not all(params.bad_words):
            raise RequestError("bad_words holds a word with no tokens", field="bad_words")
        self._check_ids("bad_words", (token for word in params.bad_words for token in word))
        loaded = list(self.sampling.custom_processors)
        for name in params.logits_processors:
            if name not in loaded:
                raise RequestError(
                    f"there is no logits processor {name!r}; --logits-processors loaded {loaded or 'none'}",
                    field="logits_processors",
                )

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{field} holds the token id {token}; ids are below {self.vocab_size}", field=field)
