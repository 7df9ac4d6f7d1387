"""Gives a new sequence its sampling settings and its logits processors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.sampling.custom import CustomProcessor
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.processors import (
    AllowedTokens,
    BadWords,
    LogitBias,
    MinTokens,
    Penalties,
    SequenceProcessor,
)
from tokenwire_backend.sampling.tensors import pack_sampling


@dataclass(frozen=True)
class SamplingSetup:
    grammars: GrammarCompiler
    custom_processors: Mapping[str, type[LogitsProcessor]] = field(default_factory=dict)

    def apply(self, choices: list[Sequence], eos_token_ids: frozenset[int], vocab_size: int) -> None:
        """Builds the processors once for all of a request's choices."""
        first, *others = choices
        first.processors = list(self._processors(first, eos_token_ids, vocab_size))
        for sequence in others:
            sequence.processors = [processor.fork() for processor in first.processors]
        for sequence in choices:
            sequence.packed_sampling = pack_sampling(sequence.params)
            for processor in sequence.processors:
                for token in sequence.request.output:  # a resumed request starts where it left off
                    processor.advance(token)

    def _processors(
        self, sequence: Sequence, eos_token_ids: frozenset[int], vocab_size: int
    ) -> Iterator[SequenceProcessor]:
        params, prompt = sequence.params, sequence.request.prompt
        if params.logit_bias:
            yield LogitBias(params.logit_bias)
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            yield Penalties(params, prompt)
        for name, processor_class in self.custom_processors.items():  # in the flag's order: a request's map has none
            if name in params.logits_processors:
                yield CustomProcessor(processor_class, params.logits_processors[name], prompt)
        if params.bad_words:
            yield BadWords(params.bad_words)
        if params.allowed_token_ids:
            yield AllowedTokens(params.allowed_token_ids, vocab_size)
        if params.min_tokens:
            # A grammar holds EOS back itself, because it must allow EOS when its text is complete.
            banned = sequence.stop_ids - eos_token_ids if params.grammar else sequence.stop_ids
            yield MinTokens(params.min_tokens, banned)
        if params.grammar:
            no_eos_before = sequence.max_len if params.ignore_eos else params.min_tokens
            yield self.grammars.compile(params.grammar, no_eos_before)
