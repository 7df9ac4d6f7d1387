"""Each route's body as a `tokenwire.v1` request, and its response as JSON. Batch files use these too."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from tokenwire._common.json_reader import Alias, Harmless, Int32, JsonObject, JsonReader, LeftOut, Refused, refuse
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.bodies import Inputs, PromptFields
from tokenwire_frontend.api.openai.other_fields import ON_EVERY_ROUTE
from tokenwire_frontend.api.openai.replies import Json
from tokenwire_frontend.api.openai.requests import Body, embed_inputs, prompt_settings
from tokenwire_frontend.output.pooled import best_first


class Document(JsonObject):
    text: str

    other_fields = dict.fromkeys(("id", "type", "metadata"), Harmless())


Texts = Annotated[str | list[str | Document], Meta(description='a string, or a list of strings or of {"text": ...}')]


class _ClassifierFields(PromptFields):
    use_activation: bool | None = None

    other_fields = {
        **ON_EVERY_ROUTE,
        **dict.fromkeys(("activation", "softmax"), Alias("use_activation")),
        **dict.fromkeys(("instruction", "chat_template_kwargs"), Refused("is not supported: write it into the texts")),
    }


class _PairFields(_ClassifierFields, kw_only=True):
    documents: Texts
    max_tokens_per_doc: Int32 | None = None


class ScoreBody(_PairFields, kw_only=True):
    queries: Texts

    other_fields = {
        **_ClassifierFields.other_fields,
        **dict.fromkeys(("text_1", "data_1", "query"), Alias("queries")),
        **dict.fromkeys(("text_2", "data_2", "items"), Alias("documents")),
        "encoding_format": Refused("is not supported: scores are numbers", off=("float",)),
    }


class RerankBody(_PairFields, kw_only=True):
    query: str
    top_n: Int32 = 0
    return_documents: bool = True

    other_fields = {
        **_ClassifierFields.other_fields,
        "top_k": Alias("top_n"),
        "texts": Alias("documents"),
        "max_chunks_per_doc": LeftOut("a document is never split; max_tokens_per_doc cuts it"),
        "rank_fields": Refused("is not supported: a document is its text", off=([], ["text"])),
    }


class ClassifyBody(_ClassifierFields, kw_only=True):
    input: Inputs


@dataclass(frozen=True)
class RetrievalCall:
    request: pb.ScoreRequest | pb.ClassifyRequest
    request_id: str
    names: Mapping[str, str]
    """For `named_as_sent`."""
    reply: Callable[[Any, str], Json]
    """Takes the response and the request's id."""


ReadCall = Callable[[Body], RetrievalCall]


def read_score(body: Body) -> RetrievalCall:
    reader = JsonReader()
    value = reader.parse_object(body)
    fields = reader.read(value, ScoreBody)
    aliases = {rule.name: key for key in value if isinstance(rule := ScoreBody.other_fields.get(key), Alias)}

    def reply(response: pb.ScoreResponse, request_id: str) -> Json:
        data = [{"index": each.index, "object": "score", "score": each.score} for each in response.results]
        return _listing(f"score-{request_id}", response, data)

    return RetrievalCall(_score_request(reader, fields, _texts(fields.queries)), fields.request_id, aliases, reply)


def read_rerank(body: Body) -> RetrievalCall:
    reader = JsonReader()
    fields = reader.read(reader.parse(body), RerankBody)
    if fields.top_n < 0:
        refuse("top_n", "cannot be negative")
    request = _score_request(reader, fields, [fields.query])

    def reply(response: pb.ScoreResponse, request_id: str) -> Json:
        results = [
            {"index": each.index, "relevance_score": each.score}
            | ({"document": {"text": request.documents[each.index]}} if fields.return_documents else {})
            for each in best_first(response, fields.top_n).results
        ]
        return {"id": f"rerank-{request_id}", "model": response.model, "usage": _usage(response), "results": results}

    return RetrievalCall(request, fields.request_id, {"queries": "query"}, reply)


def read_classify(body: Body) -> RetrievalCall:
    reader = JsonReader()
    fields = reader.read(reader.parse(body), ClassifyBody)
    request = pb.ClassifyRequest(
        inputs=embed_inputs(fields.input),
        use_activation=fields.use_activation,
        notes=reader.notes,
        **prompt_settings(fields),
    )

    def reply(response: pb.ClassifyResponse, request_id: str) -> Json:
        data = [
            {"index": index, "label": each.label, "probs": list(each.probs), "num_classes": len(each.probs)}
            for index, each in enumerate(response.results)
        ]
        return _listing(f"classify-{request_id}", response, data)

    return RetrievalCall(request, fields.request_id, {}, reply)


READERS: dict[str, ReadCall] = {
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), read_rerank),
    **dict.fromkeys(("/v1/score", "/score"), read_score),
    **dict.fromkeys(("/classify", "/v1/classify"), read_classify),
}


def _score_request(reader: JsonReader, fields: _PairFields, queries: list[str]) -> pb.ScoreRequest:
    settings = prompt_settings(fields)
    if settings.pop("add_special_tokens") is False:
        refuse("add_special_tokens", "cannot be false: they separate the query from the document")
    return pb.ScoreRequest(
        queries=queries,
        documents=_texts(fields.documents),
        use_activation=fields.use_activation,
        max_tokens_per_doc=fields.max_tokens_per_doc,
        notes=reader.notes,
        **settings,
    )


def _texts(given: Texts) -> list[str]:
    return [given] if isinstance(given, str) else [each if isinstance(each, str) else each.text for each in given]


def _listing(id: str, response: pb.ScoreResponse | pb.ClassifyResponse, data: list[Json]) -> Json:
    head = {"id": id, "object": "list", "created": int(time.time()), "model": response.model}
    return head | {"data": data, "usage": _usage(response)}


def _usage(response: pb.ScoreResponse | pb.ClassifyResponse) -> Json:
    return {
        "prompt_tokens": response.usage.prompt_tokens,
        "completion_tokens": 0,
        "total_tokens": response.usage.total_tokens,
    }
