"""What an Open Inference Protocol request means, over REST or gRPC.

It is translated to an OpenAI completion request, so the same fields, defaults and errors apply.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenwire import __version__
from tokenwire._common.json_reader import Harmless, JsonObject, JsonReader, LeftOut, Refused, refuse, shown
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.kserve.tensors import INPUTS
from tokenwire_frontend.api.openai import prompts
from tokenwire_frontend.api.openai.completions import FINISH_REASONS
from tokenwire_frontend.api.openai.requests import CompletionRequest, named_as_sent, read_completion
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

VERSION = "1"
OUTPUTS = ("text_output", "finish_reason")
SERVER_METADATA: dict[str, Any] = {
    "name": "tokenwire",
    "version": __version__,
    "extensions": ["binary_tensor_data", "generate", "parameters"],
}

_NAMES = {"prompt": "text_input"}

Outputs = dict[str, list[str]]  # by tensor: an element for each choice of each prompt


class _TritonFields(JsonObject):
    """The settings that are not a completion's, and those of a completion that no output tensor could carry."""

    text_input: str | list[str]
    stream: bool | None = None
    exclude_input_in_output: bool | None = None
    lora_name: str | None = None

    other_fields = {
        "return_finish_reason": Harmless(),  # that output is always there
        "timeout": LeftOut("it is for Triton's batching queue. To limit a request, give the call a deadline"),
        **dict.fromkeys(("echo", "return_token_ids"), Refused("is not supported; leave it out")),
        **dict.fromkeys(
            ("prompt", "model", "logprobs", "prompt_logprobs", "stream_options"),
            Refused("is not supported; leave it out", off=()),
        ),
    }


@dataclass(frozen=True)
class InferRequest:
    completion: CompletionRequest
    with_prompt: bool
    outputs: Sequence[str]

    def refuse_stream(self, instead: str) -> None:
        if self.completion.stream:
            raise RequestError(f"stream is true, but this call has one reply; use {instead}", field="stream")

    async def run(self, service: Service, ctx: RequestContext) -> Outputs:
        return self._whole(await prompts.joined(await prompts.start(service, self.completion, ctx)))

    async def start(self, service: Service, ctx: RequestContext) -> AsyncIterator[tuple[Outputs, bool]]:
        """Returns once admitted. Each item says if it is the last; unless `stream` is set, the first is."""
        responses = await prompts.start(service, self.completion, ctx)

        async def pieces() -> AsyncIterator[tuple[Outputs, bool]]:
            if not self.completion.stream:
                yield self._whole(await prompts.joined(responses)), True
                return
            first = True
            async for place, response in responses:
                yield self._piece(place, response, first), response.HasField("usage")
                first = False

        return pieces()

    def _whole(self, responses: Sequence[pb.GenerateResponse]) -> Outputs:
        pieces = [self._piece(place, response, True) for place, response in enumerate(responses)]
        return {name: [element for piece in pieces for element in piece[name]] for name in self.outputs}

    def _piece(self, place: int, response: pb.GenerateResponse, first: bool) -> Outputs:
        """A choice with nothing new has empty elements."""
        request = self.completion.requests[place]
        count = max(request.sampling.n, 1)
        texts, reasons = [request.prompt if first and self.with_prompt else ""] * count, [""] * count
        for choice in response.choices:
            texts[choice.index] += choice.text
            reasons[choice.index] = FINISH_REASONS[choice.finish_reason] or ""
        return {name: texts if name == "text_output" else reasons for name in self.outputs}


def read_inference(
    reader: JsonReader,
    model: str,
    version: str,
    inputs: Mapping[str, Any],
    parameters: Mapping[str, Any],
    outputs: Sequence[str] = (),
    *,
    stream_by_default: bool = False,
) -> InferRequest:
    """A setting may be an input, a parameter or a key of sampling_parameters, as Triton's clients expect."""
    check_version(version)
    for name in outputs:
        if name not in OUTPUTS:
            raise RequestError(
                f"there is no output {shown(name)}; the outputs are {', '.join(OUTPUTS)}", field="outputs"
            )
    settings = _merged(inputs, parameters)
    sampling = settings.pop("sampling_parameters", None) or {}
    sampling = reader.parse(sampling, "sampling_parameters") if isinstance(sampling, str) else sampling
    if not isinstance(sampling, dict):
        refuse("sampling_parameters", f"must be a JSON object; got {shown(sampling)}")
    settings = _merged(settings, sampling)

    names = (*_TritonFields.__struct_fields__, *_TritonFields.other_fields)
    own = reader.read({key: settings.pop(key, None) for key in names}, _TritonFields)
    stream = stream_by_default if own.stream is None else own.stream
    settings |= {"model": own.lora_name or model, "prompt": own.text_input, "stream": stream}
    with named_as_sent(_NAMES):
        completion = read_completion(settings, reader)
    if stream and len(completion.requests) > 1:
        refuse("text_input", "must be one text when stream is true; send a request for each")
    with_prompt = not (stream if own.exclude_input_in_output is None else own.exclude_input_in_output)
    completion = replace(completion, names={**completion.names, **_NAMES})
    return InferRequest(completion, with_prompt, list(dict.fromkeys(outputs)) or OUTPUTS)


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in first.items() if value is not None}
    for key, value in second.items():
        if value is not None and merged.setdefault(key, value) != value:
            raise RequestError(f"{shown(key)} is given twice, with different values", field=key[:64])
    return merged


def check_version(version: str) -> None:
    if version not in ("", VERSION):
        message = f"there is no model version {shown(version)}; use {VERSION} or none"
        raise RequestError(message, field="model_version", code=ErrorCode.NOT_FOUND)


def is_served(info: pb.GetModelInfoResponse, name: str, version: str) -> bool:
    return version in ("", VERSION) and name in (info.model, *info.aliases, *info.adapters)


def model_metadata(info: pb.GetModelInfoResponse, name: str, version: str) -> dict[str, Any]:
    check_version(version)
    if not is_served(info, name, version):
        message = f"the model {shown(name)} is not served here; use {shown(info.model)}"
        raise RequestError(message, field="model", code=ErrorCode.NOT_FOUND)
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "tokenwire",
        "inputs": [
            {"name": tensor, "datatype": datatype, "shape": [-1 if tensor == "text_input" else 1]}
            for tensor, datatype in INPUTS.items()
        ],
        "outputs": [{"name": tensor, "datatype": "BYTES", "shape": [-1]} for tensor in OUTPUTS],
    }
