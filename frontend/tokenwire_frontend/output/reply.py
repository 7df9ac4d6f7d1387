"""The state of one request's `n` choices, between the engine's outputs and the public messages.

It holds everything that a choice needs to resume on another backend. `submit` then includes the tokens fed so far,
and held-back text, half a character or half a tool call simply continue. It is not thread-safe.
"""

import hashlib
from collections import deque

from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.output.choice import LOGPROB_WEIGHT, ChoiceState, OutputSettings, write_logprobs
from tokenwire_frontend.output.schema_check import OutputCollector
from tokenwire_frontend.output.timer import ChoiceTimer

_MESSAGE_WEIGHT = 512 << 10


def choice_seed(seed: int, index: int) -> int:
    """A hash, since with `seed + index` seeds 1 and 2 would share choices. 53 bits are exact in any JSON parser."""
    if index == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8]) >> 11


class ReplyBuilder:
    def __init__(
        self,
        submit: engine_pb2.Submit,
        settings: OutputSettings,
        first: pb.GenerateResponse,
        echo: str,
        collector: OutputCollector | None,
    ) -> None:
        """`first` has the model's name, and the fields that only the first message carries."""
        sampling = settings.sampling
        self._model = first.model
        self.collector = collector
        """Set if finished outputs must be checked against a schema."""
        self.timer: ChoiceTimer | None = None
        """Set this to have the last message carry the timings of the only choice."""
        self._submit = submit
        self._settings = settings
        self._choices = [ChoiceState(settings, choice_seed(sampling.seed, index), echo) for index in range(sampling.n)]
        self._running = sampling.n
        self._with_deltas: dict[int, ChoiceState] = {}
        self._cached_tokens: int | None = None
        self._first: pb.GenerateResponse | None = first
        self.done = False
        """Every choice has ended, and everything has been taken."""

        # Choice 0 alone computes the prompt's logprobs. The first token has none.
        wanted = sampling.HasField("prompt_logprobs")
        self._prompt_logprobs: deque[engine_pb2.Logprobs | None] = deque([None] if wanted else [])
        self._prompt_missing = len(settings.prompt_ids) - 1 if wanted else 0
        self._prompt_taken = 0
        self._prompt_repeats = 0
        self._started = False

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self._choices)

    def submit(self, index: int, may_share: bool = False) -> engine_pb2.Submit:
        """Starts a choice, or resumes it. Outputs of an earlier submit of that choice must not be fed afterwards."""
        submit = engine_pb2.Submit(another_choice=may_share)
        if not may_share:
            submit.CopyFrom(self._submit)
        submit.sampling.seed = self._choices[index].seed
        submit.output_token_ids.extend(self._choices[index].token_ids)
        if index == 0 and self._prompt_missing:
            self._prompt_repeats = len(self._settings.prompt_ids) - 1 - self._prompt_missing
        else:
            submit.sampling.ClearField("prompt_logprobs")
        return submit

    def feed(self, index: int, output: engine_pb2.Output) -> bool:
        """True once the choice has ended. If the output has no `finish`, the caller then cancels its sequence."""
        choice = self._choices[index]
        if choice.finish:
            return True
        self._started = True
        if index == 0:
            if self._cached_tokens is None and output.HasField("cached_tokens"):
                self._cached_tokens = output.cached_tokens
            if self._prompt_missing:
                self._feed_prompt_logprobs(output)
        choice.feed(output)
        if self.timer:
            self.timer.record(output, choice.has_text)
        if choice.has_delta:
            self._with_deltas[index] = choice
        if choice.finish:
            self._running -= 1
            return True
        return False

    def take(self) -> pb.GenerateResponse | None:
        """What is new since the last take, up to about a megabyte. Call it again until it gives None."""
        choices_ready = self._with_deltas and not self._prompt_missing
        if not (choices_ready or (self._started and self._prompt_logprobs)):
            return None
        response, self._first = self._first or pb.GenerateResponse(model=self._model), None
        weight = 0
        while self._prompt_logprobs and weight < _MESSAGE_WEIGHT:
            entry, token_id = response.prompt_logprobs.add(), self._settings.prompt_ids[self._prompt_taken]
            write_logprobs(entry, token_id, self._prompt_logprobs.popleft(), self._settings.detokenizer)
            self._prompt_taken += 1
            weight += LOGPROB_WEIGHT * (1 + len(entry.top))
        for index in list(self._with_deltas) if choices_ready else ():
            if weight >= _MESSAGE_WEIGHT:
                break
            choice = self._with_deltas.pop(index)
            weight += choice.write(response.choices.add(index=index))
            if choice.has_delta:
                self._with_deltas[index] = choice
        self.done = not self._running and not self._with_deltas
        if self.done or self._settings.sampling.continuous_usage_stats:
            usage = response.usage
            usage.prompt_tokens, usage.completion_tokens = len(self._settings.prompt_ids), self.completion_tokens
            usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
            usage.cached_tokens = self._cached_tokens or 0
            usage.created_cache_tokens = max(0, self._settings.cacheable_tokens - usage.cached_tokens)
            usage.reasoning_tokens = sum(choice.reasoning_tokens for choice in self._choices)
        if self.done and self.timer:
            self.timer.write(response.metrics, self.completion_tokens)
        return response

    def _feed_prompt_logprobs(self, output: engine_pb2.Output) -> None:
        # A backend that takes over starts again from the prompt's second token.
        repeats = min(self._prompt_repeats, len(output.prompt_logprobs))
        self._prompt_repeats -= repeats
        new = output.prompt_logprobs[repeats : repeats + self._prompt_missing]
        self._prompt_logprobs.extend(new)
        self._prompt_missing = 0 if output.finish else self._prompt_missing - len(new)
