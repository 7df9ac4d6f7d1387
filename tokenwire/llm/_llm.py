"""The `LLM` class."""

import asyncio
import functools
import itertools
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tqdm.auto import tqdm

from tokenwire._common.replies import join
from tokenwire.errors import RequestError
from tokenwire.llm import _requests as build
from tokenwire.llm._arguments import read_arguments
from tokenwire.llm._outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    completion_output,
    logprobs_by_position,
)
from tokenwire.llm._params import LoRARequest, PoolingParams, SamplingParams
from tokenwire.llm._requests import Conversation, Prompt
from tokenwire.v1 import admin_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.requests import EmbeddingsRequest, read_embeddings
from tokenwire_frontend.api.retrieval.calls import RetrievalCall, read_classify, read_score
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

if TYPE_CHECKING:
    from torch import Tensor

In = TypeVar("In")
Out = TypeVar("Out")

ProgressBar = bool | Callable[..., Any]
"""Whether to show one, or a function that makes it in place of tqdm."""
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class PromptError(RequestError, ValueError):
    """One prompt of a call was refused or failed. The call's other prompts are cancelled."""

    def __init__(self, index: int, cause: RequestError) -> None:
        super().__init__(f"prompt {index}: {cause.message}", field=cause.field, code=cause.code)
        self.index = index


class LLM:
    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **flags: Any) -> None:
        """`flags` are those of `tokenwire serve`, such as `max_model_len=4096`. A wrong one raises SetupError."""
        frontend, self._options = read_arguments({"model": model, "tokenizer": tokenizer, **flags})
        from tokenwire.llm._in_process import InProcessServer  # loads torch

        self._server = InProcessServer(frontend, self._options)
        self._close = weakref.finalize(self, self._server.close)
        self._request_ids = map(str, itertools.count())
        self._adapters: dict[str, LoRARequest] = {}

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in their order. Every prompt is checked before any runs."""
        listed = build.prompt_list(prompts)
        priorities = build.one_each(0 if priority is None else priority, len(listed), "priority")
        fields = _for_each(lambda prompt: build.prompt_fields(prompt, "prompt"), listed)
        bodies = [each | {"priority": level} for each, level in zip(fields, priorities, strict=True)]
        return self._generate(bodies, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        **chat_fields: Any,
    ) -> list[RequestOutput]:
        """Takes a conversation or a list of them. `chat_fields` are as in HTTP: `tools`, `chat_template_kwargs`, ..."""
        conversations = [messages] if messages and isinstance(messages[0], Mapping) else messages
        chat_fields.pop("chat_template_content_format", None)  # the template is probed for it
        if chat_fields.get("chat_template"):
            raise ValueError("a chat template cannot come with a call: pass it as LLM(chat_template=...)")
        bodies = [{"messages": each, **chat_fields} for each in conversations]
        return self._generate(bodies, sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: Adapters = None,
        **fields: Any,
    ) -> list[EmbeddingRequestOutput]:
        """`fields` are as in HTTP, such as `truncate_prompt_tokens`."""
        inputs = _for_each(lambda prompt: build.prompt_fields(prompt, "input") | fields, build.prompt_list(prompts))
        return [
            EmbeddingRequestOutput(
                next(self._request_ids), EmbeddingOutput(list(each.values)), list(each.token_ids), response.digest
            )
            for response in self._pool(read_embeddings, inputs, pooling_params, lora_request, use_tqdm)
            for each in response.embeddings
        ]

    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: Adapters = None,
        **fields: Any,
    ) -> list[ClassificationRequestOutput]:
        inputs = _for_each(lambda prompt: build.prompt_fields(prompt, "input") | fields, build.prompt_list(prompts))
        return [
            ClassificationRequestOutput(
                next(self._request_ids), ClassificationOutput(list(each.probs)), list(each.token_ids), response.digest
            )
            for response in self._pool(read_classify, inputs, pooling_params, lora_request, use_tqdm)
            for each in response.results
        ]

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        use_tqdm: ProgressBar = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: Adapters = None,
        **fields: Any,
    ) -> list[ScoringRequestOutput]:
        """Takes one query for all documents, or one for each."""
        firsts, seconds = build.prompt_list(queries), build.prompt_list(documents)
        firsts = build.one_each(firsts[0] if len(firsts) == 1 else firsts, len(seconds), "queries")
        pairs = [
            {"queries": [query], "documents": [document], **fields}
            for query, document in zip(firsts, seconds, strict=True)
        ]
        return [
            ScoringRequestOutput(
                next(self._request_ids), ScoringOutput(each.score), list(each.token_ids), response.digest
            )
            for response in self._pool(read_score, pairs, pooling_params, lora_request, use_tqdm)
            for each in response.results
        ]

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: the model's generation_config.json."""
        request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=[0]))
        sampling = self._run_all(Service.render, [request], use_tqdm=False)[0].sampling
        return SamplingParams(**{name: getattr(sampling, name) for name in build.MODEL_DEFAULTS})

    def update_weights(
        self, weights: "str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"
    ) -> str:
        """Takes a checkpoint, or all of a model's tensors, as `state_dict()` gives them. Returns the new digest.

        Weights that do not fit raise RequestError, and the old ones stay.
        """
        from tokenwire.llm._checkpoints import as_checkpoint

        with as_checkpoint(weights, self._options) as path:
            request = admin_pb2.UpdateWeightsRequest(model_path=path)
            return self._server.run(lambda service: service.admin.update_weights(request)).digest

    def unload_adapter(self, name: str) -> None:
        """Frees the host memory of an adapter that a LoRARequest loaded."""
        request = admin_pb2.UnloadAdapterRequest(lora_name=name)
        self._server.run(lambda service: service.admin.unload_adapter(request))
        self._adapters.pop(name, None)

    def reset_prefix_cache(self) -> bool:
        self._server.run(lambda service: service.admin.reset_prefix_cache())
        return True

    def close(self) -> None:
        """Frees the model's memory, and ends its threads and processes. Dropping the last reference does the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from tokenwire.llm._checkpoints import load_tokenizer

        return load_tokenizer(self._server.files)

    def _generate(
        self,
        bodies: list[dict[str, Any]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: Adapters,
        use_tqdm: ProgressBar,
    ) -> list[RequestOutput]:
        params = build.one_each(sampling_params, len(bodies), "sampling_params")
        adapters = self._load_adapters(lora_request, len(bodies))

        def read(index: int) -> pb.GenerateRequest:
            return build.generate_request(bodies[index] | _model_field(adapters[index]), params[index])

        async def check(service: Service) -> None:
            for index, request in enumerate(requests):
                with _naming_prompt(index):
                    service.check(request)
                await asyncio.sleep(0)  # lets Ctrl-C in

        requests = _for_each(read, range(len(bodies)))
        self._server.run(check)
        responses = self._run_all(_whole_reply, requests, use_tqdm)
        return list(map(self._request_output, requests, responses, params, adapters))

    def _request_output(
        self,
        request: pb.GenerateRequest,
        response: pb.GenerateResponse,
        params: SamplingParams | None,
        adapter: LoRARequest | None,
    ) -> RequestOutput:
        sampling, detokenize = request.sampling, params is None or params.detokenize
        has_logprobs = sampling.HasField("prompt_logprobs")
        return RequestOutput(
            request_id=next(self._request_ids),
            prompt=response.prompt_text or request.prompt or None,
            prompt_token_ids=list(response.prompt_token_ids),
            prompt_logprobs=[None, *logprobs_by_position(response.prompt_logprobs[1:])] if has_logprobs else None,
            outputs=[completion_output(choice, sampling, detokenize=detokenize) for choice in response.choices],
            lora_request=adapter,
            num_cached_tokens=response.usage.cached_tokens,
            digest=response.digest,
        )

    def _pool(
        self,
        read: Callable[[bytes], EmbeddingsRequest | RetrievalCall],
        inputs: list[dict[str, Any]],
        params: PoolingParams | Sequence[PoolingParams] | None,
        lora_request: Adapters,
        use_tqdm: ProgressBar,
    ) -> list[Any]:
        """The response to each input."""
        each_params = build.one_each(params or PoolingParams(), len(inputs), "pooling_params")
        parts = zip(each_params, inputs, self._load_adapters(lora_request, len(inputs)), strict=True)
        bodies = [own.as_fields() | fields | _model_field(adapter) for own, fields, adapter in parts]
        requests = _for_each(lambda body: read(build.as_json(body)).request, bodies)
        for request in requests:
            request.return_token_ids = True
        return self._run_all(Service.run_pooling, requests, use_tqdm)

    def _load_adapters(self, lora_request: Adapters, count: int) -> list[LoRARequest | None]:
        adapters = build.one_each(lora_request, count, "lora_request")
        distinct = dict.fromkeys(filter(None, adapters))
        if len({each.lora_name for each in distinct}) < len(distinct):
            raise ValueError("two different LoRARequests of one call have the same lora_name")
        for adapter in distinct:
            if adapter.lora_path and (adapter.load_inplace or self._adapters.get(adapter.lora_name) != adapter):
                self._load_adapter(adapter)
        return adapters

    def _load_adapter(self, adapter: LoRARequest) -> None:
        request = admin_pb2.LoadAdapterRequest(
            lora_name=adapter.lora_name, lora_path=os.fspath(adapter.lora_path), load_inplace=True
        )
        self._server.run(lambda service: service.admin.load_adapter(request))
        self._adapters[adapter.lora_name] = adapter

    def _run_all(
        self,
        call: Callable[[Service, In, RequestContext], Awaitable[Out]],
        requests: Sequence[In],
        use_tqdm: ProgressBar,
    ) -> list[Out]:
        results: dict[int, Out] = {}
        remaining = enumerate(requests)

        async def work_through(service: Service) -> None:
            for index, request in remaining:
                with _naming_prompt(index), RequestContext("llm") as ctx:
                    service.accept(ctx)
                    results[index] = await call(service, request, ctx)
                bar.update()

        async def run(service: Service) -> None:
            try:
                async with asyncio.TaskGroup() as tasks:
                    # Twice a batch keeps the engine's queue full, and bounds the memory of a long list.
                    for _ in range(
                        min(len(requests), 2 * self._options.max_num_seqs, service.options.max_concurrent_requests)
                    ):
                        tasks.create_task(work_through(service))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        make_bar = use_tqdm if callable(use_tqdm) else functools.partial(tqdm, disable=not use_tqdm)
        with make_bar(total=len(requests), desc="Processed prompts") as bar:
            self._server.run(run)
        return [results[index] for index in range(len(requests))]


async def _whole_reply(service: Service, request: pb.GenerateRequest, ctx: RequestContext) -> pb.GenerateResponse:
    return join([response async for response in await service.generate(request, ctx)])


def _model_field(adapter: LoRARequest | None) -> dict[str, str]:
    return {"model": adapter.lora_name} if adapter else {}


def _for_each(convert: Callable[[In], Out], prompts: Iterable[In]) -> list[Out]:
    converted = []
    for index, prompt in enumerate(prompts):
        with _naming_prompt(index):
            converted.append(convert(prompt))
    return converted


@contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise PromptError(index, error) from None
