"""Translates between the link's messages and the engine's plain data."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.build import Backend
from tokenwire_backend.engine.request import (
    Constraint,
    EngineOutput,
    EngineRequest,
    Grammar,
    Logprobs,
    ReasoningBlock,
    ReasoningMarker,
    SamplingParams,
    Tenant,
)
from tokenwire_backend.models import CausalLM, PoolingConfig
from tokenwire_backend.models.classifier import Classifier
from tokenwire_backend.options import BackendOptions

_FINISHES = {"stop": pb.FINISH_STOP, "length": pb.FINISH_LENGTH}
_ROLES = {"both": pb.ROLE_UNSPECIFIED, "prefill": pb.ROLE_PREFILL, "decode": pb.ROLE_DECODE}
_CODES = {
    ErrorCode.OVERLOADED: pb.ERROR_CODE_OVERLOADED,
    ErrorCode.UNAVAILABLE: pb.ERROR_CODE_UNAVAILABLE,
    ErrorCode.FAILED: pb.ERROR_CODE_FAILED,
}
_MAX_PROMPT_LOGPROBS = 512  # in one output


class StaleSubmit(RequestError):
    """It was prepared for weights or an adapter that this backend no longer has, or is about to replace."""


def engine_info(backend: Backend, options: BackendOptions) -> pb.EngineInfo:
    input_processor, runner = backend.engine.input_processor, backend.worker.runner
    adapters = input_processor.adapters.by_name
    return pb.EngineInfo(
        model=options.model,
        digest=backend.digest,
        takes_choices=True,
        role=_ROLES[options.role],
        fingerprint=backend.worker.fingerprint,
        max_model_len=input_processor.max_model_len,
        vocab_size=input_processor.vocab_size,
        padded_vocab_size=runner.model.vocab_size,
        eos_token_ids=sorted(input_processor.eos_token_ids),
        files_digest=hashlib.sha256(backend.files.to_bytes()).hexdigest(),
        takes_commands=options.enable_admin_api,
        adapters=adapters,
        adapter_paths={name: adapter.path for name, adapter in adapters.items()},
        adapter_digests={name: adapter.digest for name, adapter in adapters.items()},
        block_size=options.block_size,
        caches_prefixes=options.enable_prefix_caching and not runner.model.is_encoder,
        max_num_seqs=runner.limits.max_seqs,
        embedding_size=input_processor.pooling.size(runner.model.config.hidden_size),
        tasks=_tasks(runner.model),
        pooling=_pooling_info(input_processor.pooling, runner.model.classifier),
        image_placeholder=backend.vision.processor.placeholder if backend.vision else "",
        dtype=str(backend.worker.dtype).removeprefix("torch."),
        quantization=runner.model.quantization or "",
        device=runner.device.kind,
        kernels=runner.kernels.name,
        logits_processors=list(input_processor.sampling.custom_processors),
    )


def _tasks(model: CausalLM) -> list[str]:
    if model.classifier:
        return ["classify", "score"] if len(model.classifier.labels) == 1 else ["classify"]
    return ["generate", "embed", "score"] if "generate" in model.tasks else ["embed", "score"]


def _pooling_info(pooling: PoolingConfig, classifier: Classifier | None) -> pb.PoolingInfo:
    if classifier:
        return pb.PoolingInfo(labels=classifier.labels, activation=classifier.activation)
    return pb.PoolingInfo(
        prompts=pooling.prompts,
        default_prompt_name=pooling.default_prompt_name,
        lower_case=pooling.lower_case,
        normalized=pooling.normalize,
    )


def group_choices(submits: Iterable[pb.Submit]) -> list[list[pb.Submit]]:
    """The submits of a message, with those of one request together."""
    groups: list[list[pb.Submit]] = []
    for submit in submits:
        if submit.another_choice and groups:
            groups[-1].append(submit)
        else:
            groups.append([submit])
    return groups


def read_choices(submits: list[pb.Submit], engine_ids: list[int]) -> list[EngineRequest]:
    """Only the first submit has the prompt and the settings. The requests made for the others share its objects."""
    first = _read_submit(submits[0], engine_ids[0])
    return [first] + [
        replace(
            first,
            id=engine_id,
            params=replace(first.params, seed=submit.sampling.seed, prompt_logprobs=None),
            output=submit.output_token_ids[:],
        )
        for submit, engine_id in zip(submits[1:], engine_ids[1:], strict=True)
    ]


def tenant_of(submit: pb.Submit) -> Tenant:
    """A user's bulk requests count as a second user, so that they take turns with that user's other requests."""
    return Tenant(submit.tenant_key, submit.tenant_user + " in bulk" * submit.is_bulk)


def _read_submit(submit: pb.Submit, engine_id: int) -> EngineRequest:
    return EngineRequest(
        id=engine_id,
        prompt=submit.prompt_token_ids[:],
        params=SamplingParams(max_tokens=0) if submit.embed else _read_sampling(submit.sampling),
        output=[] if submit.embed else submit.output_token_ids[:],
        task="pool" if submit.embed else "generate",
        adapter=submit.adapter,
        adapter_digest=submit.adapter_digest,
        cache_salt=submit.cache_salt,
        priority=submit.priority,
        tenant=tenant_of(submit),
        lost_backend=submit.lost_backend,
        is_bulk=submit.is_bulk,
        second_segment=submit.second_segment,
        instruction_tokens=submit.instruction_tokens,
    )


def write_output(response: pb.ExchangeResponse, link_id: int, output: EngineOutput) -> None:
    message = response.outputs.add(id=link_id, token_ids=output.token_ids)
    if output.cached_tokens is not None:
        message.cached_tokens, message.queue_seconds = output.cached_tokens, output.queue_seconds
    if output.logprobs:
        message.logprobs.extend(map(_logprobs, output.logprobs))
    if output.prompt_logprobs:
        message.prompt_logprobs.extend(map(_logprobs, output.prompt_logprobs))
    if output.embedding is not None:
        message.embedding.extend(output.embedding)
    if output.finish is not None:
        message.finish = _FINISHES[output.finish]
    if output.error is not None:
        message.error.CopyFrom(error_message(output.error))


def error_message(error: RequestError) -> pb.Error:
    code = pb.ERROR_CODE_STALE if isinstance(error, StaleSubmit) else _CODES.get(error.code, pb.ERROR_CODE_INVALID)
    return pb.Error(code=code, message=error.message, field=error.field)


def split_output(output: EngineOutput) -> Iterator[EngineOutput]:
    """Spreads a long prompt's logprobs over several outputs, so that no message is huge or slow to build."""
    entries = output.prompt_logprobs or []
    last = (len(entries) - 1) // _MAX_PROMPT_LOGPROBS * _MAX_PROMPT_LOGPROBS
    for start in range(0, last, _MAX_PROMPT_LOGPROBS):
        yield EngineOutput(
            output.id,
            [],
            prompt_logprobs=entries[start : start + _MAX_PROMPT_LOGPROBS],
            cached_tokens=output.cached_tokens,
            queue_seconds=output.queue_seconds,
        )
        output.cached_tokens = None
    output.prompt_logprobs = entries[last:]
    yield output


def output_size(output: EngineOutput) -> int:
    """Roughly how many numbers the output holds."""
    total = 4 + len(output.token_ids)
    if output.embedding:
        total += len(output.embedding)
    if output.logprobs:
        total += _logprobs_size(output.logprobs)
    if output.prompt_logprobs:
        total += _logprobs_size(output.prompt_logprobs)
    return total


def _logprobs_size(entries: list[Logprobs]) -> int:
    return len(entries) * (2 + 2 * len(entries[0].top_token_ids))


def refusal(error: RequestError) -> EngineOutput:
    return EngineOutput(-1, [], error=error)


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
        allowed_token_ids=tuple(sampling.allowed_token_ids),
        grammar=_read_grammar(sampling.grammar) if sampling.HasField("grammar") else None,
        logits_processors=dict(sampling.logits_processors),
        logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
        logprob_token_ids=tuple(sampling.logprob_token_ids),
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
            ReasoningMarker(marker.text, marker.token_id if marker.HasField("token_id") else None)
            for marker in (marks.open, marks.close)
        )
        reasoning = ReasoningBlock(opening, closing, marks.opened)
    return Grammar(tuple(any_of), reasoning, grammar.field or "structured_outputs", grammar.frame)
