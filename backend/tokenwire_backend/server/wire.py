"""Translates between the link's messages and the engine's plain data."""

from collections.abc import Iterator
from typing import Any, cast

from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.build import Backend
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.request import (
    Constraint,
    Grammar,
    Logprobs,
    Marker,
    Output,
    Reasoning,
    Request,
    SamplingParams,
)

_FINISHES = {"stop": pb.FINISH_STOP, "length": pb.FINISH_LENGTH}
_CODES = {
    ErrorCode.OVERLOADED: pb.ERROR_CODE_OVERLOADED,
    ErrorCode.UNAVAILABLE: pb.ERROR_CODE_UNAVAILABLE,
    ErrorCode.FAILED: pb.ERROR_CODE_FAILED,
}
_PIECE = 512  # prompt logprobs in one message


def describe(backend: Backend, options: EngineOptions) -> pb.EngineInfo:
    intake, runner = backend.engine.intake, backend.rank.runner
    return pb.EngineInfo(
        model=options.model,
        digest=backend.digest,
        max_model_len=intake.max_model_len,
        vocab_size=intake.vocab_size,
        eos_token_ids=sorted(intake.eos_token_ids),
        adapters=intake.adapters,
        block_size=options.block_size,
        max_num_seqs=runner.capacity.max_seqs,
        embedding_size=runner.decoder.spec.hidden_size,
        dtype=str(backend.rank.dtype).removeprefix("torch."),
        quantization=options.quantization or "",
        device=runner.device.kind,
        kernels=runner.kernels.name,
        logits_processors=list(intake.custom),
    )


def read_submit(submit: pb.Submit, engine_id: int) -> Request:
    return Request(
        id=engine_id,
        prompt=submit.prompt_token_ids[:],
        params=SamplingParams(max_tokens=0) if submit.embed else _read_sampling(submit.sampling),
        output=[] if submit.embed else submit.output_token_ids[:],
        embed=submit.embed,
        adapter=submit.adapter,
        cache_salt=submit.cache_salt,
        priority=submit.priority,
    )


def write_output(response: pb.ExchangeResponse, link_id: int, output: Output) -> None:
    message = response.outputs.add(id=link_id, token_ids=output.token_ids)
    if output.cached_tokens is not None:
        message.cached_tokens = output.cached_tokens
    if output.logprobs:
        message.logprobs.extend(map(_logprobs, output.logprobs))
    if output.prompt_logprobs:
        message.prompt_logprobs.extend(map(_logprobs, output.prompt_logprobs))
    if output.embedding is not None:
        message.embedding.extend(output.embedding)
    if output.finish is not None:
        message.finish = _FINISHES[output.finish]
    if (error := output.error) is not None:
        code = _CODES.get(error.code, pb.ERROR_CODE_INVALID)
        message.error.CopyFrom(pb.Error(code=code, message=error.message, field=error.field))


def pieces(output: Output) -> Iterator[Output]:
    """Splits a long prompt's logprobs off, so that no message is huge or slow to build."""
    entries = output.prompt_logprobs or []
    last = (len(entries) - 1) // _PIECE * _PIECE
    for start in range(0, last, _PIECE):
        yield Output(output.id, [], prompt_logprobs=entries[start : start + _PIECE], cached_tokens=output.cached_tokens)
        output.cached_tokens = None
    output.prompt_logprobs = entries[last:]
    yield output


def weight(output: Output) -> int:
    """Roughly how many numbers it holds."""
    total = 4 + len(output.token_ids)
    if output.embedding:
        total += len(output.embedding)
    if output.logprobs:
        total += _weight_of(output.logprobs)
    if output.prompt_logprobs:
        total += _weight_of(output.prompt_logprobs)
    return total


def _weight_of(entries: list[Logprobs]) -> int:
    return len(entries) * (2 + 2 * len(entries[0].top_token_ids))


def refusal(error: RequestError) -> Output:
    return Output(-1, [], error=error)


def _logprobs(entry: Logprobs) -> pb.Logprobs:
    return pb.Logprobs(logprob=entry.logprob, top_token_ids=entry.top_token_ids, top_logprobs=entry.top_logprobs)


def _read_sampling(sampling: pb.Sampling) -> SamplingParams:
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        min_tokens=sampling.min_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=sampling.seed,
        stop_token_ids=tuple(sampling.stop_token_ids),
        ignore_eos=sampling.ignore_eos,
        logit_bias=dict(sampling.logit_bias),
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        bad_words=tuple(tuple(word.token_ids) for word in sampling.bad_words),
        grammar=_read_grammar(sampling.grammar) if sampling.HasField("grammar") else None,
        logits_processors=dict(sampling.logits_processors),
        logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
        prompt_logprobs=sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None,
    )


def _read_grammar(grammar: pb.Grammar) -> Grammar:
    any_of = []
    for constraint in grammar.any_of:
        kind = constraint.WhichOneof("kind") or "literal"
        any_of.append(Constraint(cast(Any, kind), getattr(constraint, kind)))
    reasoning = None
    if grammar.HasField("reasoning"):
        marks = grammar.reasoning
        opening, closing = (
            Marker(marker.text, marker.token_id if marker.HasField("token_id") else None)
            for marker in (marks.open, marks.close)
        )
        reasoning = Reasoning(opening, closing, marks.opened)
    return Grammar(tuple(any_of), reasoning, grammar.field or "structured_outputs")
