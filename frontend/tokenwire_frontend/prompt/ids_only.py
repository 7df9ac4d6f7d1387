"""What a model with no tokenizer refuses: every part of a request that is text, or is matched against text."""

from typing import NoReturn

from tokenwire._common.pooling import PoolingRequest
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb


def refuse_text(request: pb.GenerateRequest | PoolingRequest) -> None:
    if isinstance(request, pb.GenerateRequest):
        sampling = request.sampling
        uses = [
            (request.HasField("prompt"), "prompt", "prompts that are text"),
            (request.HasField("chat"), "messages", "chats"),
            (bool(sampling.stop), "stop", "stop strings"),
            (bool(sampling.bad_words), "bad_words", "bad words"),
            (
                any(value for _, value in sampling.structured_outputs.ListFields()),
                "structured_outputs",
                "structured outputs",
            ),
        ]
    elif isinstance(request, pb.ScoreRequest):
        uses = [(True, "queries", "queries and documents")]
    else:
        has_prompt = isinstance(request, pb.EmbedRequest) and bool(request.prompt_name)
        uses = [(has_prompt or any(each.text for each in request.inputs), "input", "inputs that are text")]
    for is_used, field, what in uses:
        if is_used:
            refuse_without_tokenizer(field, what)


def refuse_without_tokenizer(field: str, what: str) -> NoReturn:
    raise RequestError(
        f"{what} require a tokenizer, and this model has none (--skip-tokenizer-init): use token ids", field=field
    )
