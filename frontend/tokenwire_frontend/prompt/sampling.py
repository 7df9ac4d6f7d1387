"""Checks a request's sampling settings and fills in every default, once, for all entry points."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tokenwire._common.notes import NoteKind, Notes
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.beams import resolve_beam_search
from tokenwire_frontend.prompt.encoder import TextEncoder, check_token_ids, overflow
from tokenwire_frontend.prompt.generation_config import NUMBERS, GenerationDefaults
from tokenwire_frontend.prompt.limits import at_most
from tokenwire_frontend.prompt.options import PromptOptions

_MAX_BIAS = 100
_NO_LIMIT = 2**31 - 1
"""Stands for `max_tokens` between `resolve` and `fit`."""


class SamplingResolver:
    def __init__(
        self,
        generation_config: Mapping[str, Any],
        info: engine_pb2.EngineInfo,
        options: PromptOptions,
        encoder: TextEncoder,
    ) -> None:
        self._info = info
        self._options = options
        self._encoder = encoder
        most = limits.MAX_LOGPROBS if options.max_logprobs == -1 else min(options.max_logprobs, limits.MAX_LOGPROBS)
        self._max_logprobs = min(most, info.vocab_size)
        defaults = GenerationDefaults(generation_config, options)
        self.warnings, self.default_values, self._max_tokens = defaults.warnings, defaults.values, defaults.max_tokens
        if options.max_logprobs > limits.MAX_LOGPROBS:
            self.warnings.append(f"--max-logprobs became {limits.MAX_LOGPROBS}, the most that a backend gives")
        self._defaults = pb.Sampling(
            min_tokens=0,
            n=1,
            ignore_eos=False,
            include_stop_str_in_output=False,
            skip_special_tokens=True,
            echo=False,
            return_token_ids=False,
        )
        for name, (default, _, _) in NUMBERS.items():
            setattr(self._defaults, name, self.default_values.get(name, default))

    def resolve(self, given: pb.Sampling, seed: int, notes: Notes) -> pb.Sampling:
        """All but `max_tokens`, which `fit` settles once the prompt's length is known."""
        sampling = pb.Sampling(seed=seed)
        sampling.MergeFrom(self._defaults)
        sampling.MergeFrom(given)
        self._adapt(sampling, notes)
        for name, (_, test, allowed) in NUMBERS.items():
            if not test(value := getattr(sampling, name)):
                raise RequestError(f"{name} must be {allowed}, not {value:g}", field=name)
        sampling.top_k = max(sampling.top_k, 0)
        self._check_counts(sampling)
        self._check_lists(sampling)
        if sampling.logprob_token_ids and not sampling.HasField("logprobs"):
            sampling.logprobs = 0
        if self._max_tokens:
            self._limit_length(sampling, notes)
        if sampling.echo and sampling.HasField("logprobs") and not sampling.HasField("prompt_logprobs"):
            sampling.prompt_logprobs = sampling.logprobs
        resolve_beam_search(sampling, given, notes)
        if sampling.temperature == 0 and not given.HasField("seed"):
            sampling.seed = 0  # nothing is drawn, so equal requests get equal choices
        return sampling

    def room_for_prompt(self, sampling: pb.Sampling) -> int:
        """The longest prompt that leaves room for the reply that `sampling` asks for."""
        limited = sampling.HasField("max_tokens") and sampling.max_tokens != _NO_LIMIT
        return max(1, self._info.max_model_len - (sampling.max_tokens if limited else max(1, sampling.min_tokens)))

    def fit(self, sampling: pb.Sampling, prompt_tokens: int, field: str, notes: Notes, *, chat: bool) -> None:
        context = self._info.max_model_len
        room = context - prompt_tokens
        given = sampling.HasField("max_tokens")
        if room == 0 and (sampling.max_tokens or not given):
            raise overflow(context, f"{field} has {prompt_tokens} tokens, which leaves no room for a reply", field)
        if sampling.max_tokens == _NO_LIMIT:
            sampling.max_tokens = room
        elif sampling.clamp_max_tokens and sampling.max_tokens > room:
            message = f"max_tokens is {sampling.max_tokens}, and became the {room} that the prompt leaves room for"
            notes.add(NoteKind.ADAPTED_VALUE, "max_tokens", message)
            sampling.max_tokens = room
        sampling.ClearField("clamp_max_tokens")
        for name in ("max_tokens", "min_tokens"):
            if (value := getattr(sampling, name)) > room:
                sizes = f"you requested {prompt_tokens + value} tokens ({prompt_tokens} in the {field}, {value} in the "
                raise overflow(
                    context, f"{sizes}completion): shorten the {field}, or set {name} to at most {room}", name
                )
        if self._max_tokens and (not given or sampling.max_tokens > self._max_tokens):
            sampling.max_tokens = min(room, self._max_tokens)
        elif not given:
            # A chat reply ends with EOS. A base model may never write one, so its max_new_tokens applies to raw text.
            default = room if chat else int(self.default_values.get("max_new_tokens", room))
            sampling.max_tokens = min(room, max(default, sampling.min_tokens))

    def for_engine(self, sampling: pb.Sampling, out: engine_pb2.Sampling) -> None:
        for name in (*NUMBERS, "max_tokens", "min_tokens", "seed", "ignore_eos"):
            setattr(out, name, getattr(sampling, name))
        if sampling.HasField("logprobs"):
            out.logprobs = sampling.logprobs
        if sampling.HasField("prompt_logprobs"):
            out.prompt_logprobs = sampling.prompt_logprobs
        out.stop_token_ids.extend(sampling.stop_token_ids)
        out.allowed_token_ids.extend(set(sampling.allowed_token_ids))
        out.logprob_token_ids.extend(dict.fromkeys(sampling.logprob_token_ids))
        out.logit_bias.update(sampling.logit_bias)
        out.logits_processors.update(sampling.logits_processors)
        if sampling.bad_words:
            for run in sorted(self._token_sequences(sampling.bad_words)):
                out.bad_words.add(token_ids=run)

    def _token_sequences(self, words: Sequence[str]) -> set[tuple[int, ...]]:
        """Each way to tokenize the words: after a space, and with no space before them."""
        bare = {word.lstrip(" ") or word for word in words}
        runs = self._encoder.encode_each(list({*words, *bare, *(f" {word}" for word in bare)}))
        # SentencePiece adds a space at the start of a text, so the form without one is taken from after a newline.
        newline, *lines = self._encoder.encode_each(["\n", *(f"\n{word}" for word in bare)])
        runs += [line[len(newline) :] for line in lines if line[: len(newline)] == newline]
        return {tuple(run) for run in runs if run}

    def _adapt(self, sampling: pb.Sampling, notes: Notes) -> None:
        """Reads the values that other servers take to mean "no limit" or "off"."""

        def tell(field: str, what: str) -> None:
            notes.add(NoteKind.ADAPTED_VALUE, field, f"{field} {what}")

        # No prompt could leave room for a whole context, so such a value is not a length that the client counts on.
        if sampling.max_tokens in (-1, -2) or sampling.max_tokens >= self._info.max_model_len:
            tell("max_tokens", f"is {sampling.max_tokens}, so the reply may use all the room that the prompt leaves")
            sampling.max_tokens = _NO_LIMIT
        if sampling.top_p == 0:
            tell("top_p", "is 0, so the likeliest token is taken")
            sampling.top_p, sampling.top_k = 1, 1
        if sampling.repetition_penalty == 0:
            tell("repetition_penalty", "is 0, which was read as no penalty")
            sampling.repetition_penalty = 1
        if sampling.logprobs == -1:
            sampling.logprobs = self._max_logprobs
            if self._max_logprobs < self._info.vocab_size:
                tell("logprobs", f"is -1, which asks for every token, and --max-logprobs allows {self._max_logprobs}")
        if sampling.prompt_logprobs == -1 and self._max_logprobs == self._info.vocab_size:
            sampling.prompt_logprobs = self._max_logprobs
        if padding := [id for id in sampling.logit_bias if self._info.vocab_size <= id < self._info.padded_vocab_size]:
            tell("logit_bias", f"has ids from {self._info.vocab_size} up, which have no text and were left out")
            for id in padding:
                del sampling.logit_bias[id]
        if beyond := {id: bias for id, bias in sampling.logit_bias.items() if abs(bias) > _MAX_BIAS}:
            tell("logit_bias", f"has values beyond {_MAX_BIAS} or -{_MAX_BIAS}, which were brought to those")
            sampling.logit_bias.update({id: math.copysign(_MAX_BIAS, bias) for id, bias in beyond.items()})

    def _limit_length(self, sampling: pb.Sampling, notes: Notes) -> None:
        """Applies the server's max_new_tokens to the lengths that a request names."""
        limit = f"this server's max_new_tokens of {self._max_tokens}"
        if sampling.min_tokens > self._max_tokens:
            raise RequestError(f"min_tokens is {sampling.min_tokens}, more than {limit}", field="min_tokens")
        if self._max_tokens < sampling.max_tokens < _NO_LIMIT:
            notes.add(NoteKind.ADAPTED_VALUE, "max_tokens", f"max_tokens was lowered to {limit}")
            sampling.max_tokens = self._max_tokens

    def _check_counts(self, sampling: pb.Sampling) -> None:
        options = self._options
        if not 1 <= sampling.n <= options.max_n:
            raise RequestError(f"n must be from 1 to {options.max_n} (--max-n), not {sampling.n}", field="n")
        most = self._max_logprobs
        for name in ("logprobs", "prompt_logprobs"):
            if not 0 <= (value := getattr(sampling, name)) <= most:
                raise RequestError(f"{name} must be from 0 to {most} (--max-logprobs), not {value}", field=name)
        if sampling.min_tokens < 0:
            raise RequestError(f"min_tokens must be 0 or more, not {sampling.min_tokens}", field="min_tokens")
        if not sampling.HasField("max_tokens"):
            return
        if sampling.max_tokens < (0 if sampling.echo else 1):
            raise RequestError(
                f"max_tokens must be 1 or more (or 0 with echo), not {sampling.max_tokens}", field="max_tokens"
            )
        if sampling.min_tokens > sampling.max_tokens:
            raise RequestError(
                f"min_tokens is {sampling.min_tokens}, more than max_tokens ({sampling.max_tokens})", field="min_tokens"
            )

    def _check_lists(self, sampling: pb.Sampling) -> None:
        at_most(len(sampling.stop), self._options.max_stop_strings, "strings", "stop", "--max-stop-strings")
        at_most(len(sampling.bad_words), limits.MAX_BAD_WORDS, "words", "bad_words")
        for field, longest in (("stop", limits.MAX_STOP_LENGTH), ("bad_words", limits.MAX_BAD_WORD_LENGTH)):
            for text in getattr(sampling, field):
                if not text:
                    raise RequestError(f"{field} has an empty string: remove it", field=field)
                at_most(len(text), longest, "characters in one string", field)
        at_most(len(sampling.stop_token_ids), limits.MAX_STOP_TOKEN_IDS, "ids", "stop_token_ids")
        at_most(len(sampling.allowed_token_ids), self._info.vocab_size, "ids", "allowed_token_ids")
        at_most(len(sampling.logprob_token_ids), limits.MAX_LOGPROB_TOKEN_IDS, "ids", "logprob_token_ids")
        for field in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
            check_token_ids(getattr(sampling, field), self._info.vocab_size, field)
        check_token_ids(list(sampling.logit_bias), self._info.vocab_size, "logit_bias")
        for token_id, bias in sampling.logit_bias.items():
            if math.isnan(bias):
                raise RequestError(
                    f"logit_bias must be from -100 to 100, not {bias:g} (for token {token_id})", field="logit_bias"
                )
        for name, arguments in sampling.logits_processors.items():
            if name not in self._info.logits_processors:
                loaded = ", ".join(self._info.logits_processors) or "none"
                raise RequestError(
                    f"logits_processors names {name[:100]!r}, which is not among --logits-processors ({loaded})",
                    field="logits_processors",
                )
            at_most(len(arguments), self._options.max_schema_bytes, "bytes", "logits_processors", "--max-schema-bytes")
            limits.read_object(arguments or "{}", "logits_processors")
