"""Turns records into requests. Every record becomes exactly one row, which has requests or a failure."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from tokenwire._common.pooling import PoolingRequest, PoolingResponse
from tokenwire.batch.dataset import Dataset
from tokenwire.batch.options import RowOptions
from tokenwire.batch.records import Record
from tokenwire.batch.shapes import (
    OPENAI,
    Json,
    RowContent,
    RowError,
    choose_prompt,
    make_chat,
    plain_key,
    plain_keys,
    read_example,
    shape_of,
    take_id,
)
from tokenwire.client._requests import generate_request
from tokenwire.errors import RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb

RowRequest = pb.GenerateRequest | PoolingRequest
RowResponse = pb.GenerateResponse | PoolingResponse

CHAT_URL, COMPLETIONS_URL, RESPONSES_URL = "/v1/chat/completions", "/v1/completions", "/v1/responses"
EMBEDDINGS_URL = "/v1/embeddings"
RETRIEVAL_URLS = ("/v1/rerank", "/v1/score", "/v1/classify")
URLS = (CHAT_URL, COMPLETIONS_URL, RESPONSES_URL, EMBEDDINGS_URL, *RETRIEVAL_URLS)


class Translation(Protocol):
    """An OpenAI body, read by the code that serves its route."""

    @property
    def requests(self) -> Sequence[RowRequest]: ...
    def reply(self, responses: Sequence[RowResponse]) -> Json: ...
    def as_sent(self, error: RequestError) -> RequestError: ...


Translate = Callable[[str, Json], Translation]


@dataclass(frozen=True, slots=True)
class RowFailure:
    code: str
    message: str
    field: str = ""

    @classmethod
    def of(cls, error: RequestError) -> Self:
        return cls(error.code.value, error.message, error.field)


@dataclass(slots=True)
class Row:
    index: int
    place: str
    digest: bytes  # of the record's value, so the same however the file was saved
    id: Any = None
    shape: str | None = None
    requests: Sequence[RowRequest] = ()
    failure: RowFailure | None = None
    kept: Json = field(default_factory=dict)  # goes to the output as it is
    unused: Sequence[str] = ()  # keys
    ends_on_assistant: bool = False
    translation: Translation | None = None

    @property
    def is_chat(self) -> bool:
        return any(isinstance(each, pb.GenerateRequest) and each.HasField("chat") for each in self.requests)

    def refusal(self, error: RequestError) -> RowFailure:
        return RowFailure.of(self.translation.as_sent(error) if self.translation else error)


def row_seed(seed: int, index: int) -> int:
    """Part of the stored format: a resumed run must derive what the first did. 53 bits survive any JSON reader."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{index}".encode()).digest()[:8], "big") >> 11


class Rows:
    """A data set's rows. It can be iterated more than once."""

    def __init__(self, dataset: Dataset, keywords: Json, translate: Translate, options: RowOptions) -> None:
        """`keywords` are the client's, for every row. A seed among them is the one that rows' seeds derive from."""
        self.name = dataset.name
        self._dataset = dataset
        self._keywords = keywords
        self._translate = translate
        self._last_turn = options.last_turn
        self._as_chat = options.as_chat
        self._prompt_key = self._existing_key("--prompt-column", options.prompt_column)
        self._id_key = self._existing_key("--id-column", options.id_column)
        self._shape = None if self._prompt_key else self._first_shape()
        self.is_openai = self._shape == OPENAI

    def __iter__(self) -> Iterator[Row]:
        return self.where(lambda _: True)

    def where(self, wanted: Callable[[int], bool]) -> Iterator[Row]:
        return (self._row(index, record) for index, record in enumerate(self._dataset) if wanted(index))

    def _objects(self) -> Iterator[Json]:
        return (plain_keys(record.value, "the row") for record in self._dataset if isinstance(record.value, dict))

    def _existing_key(self, flag: str, column: str | None) -> str | None:
        if column is None:
            return None
        key = plain_key(column)
        if not any(key in fields for fields in self._objects()):
            keys = ", ".join(itertools.islice(next(self._objects(), {}), 20)) or "none"
            raise SetupError(f"{flag}: no row of {self.name} has a value for {column!r}. The first has: {keys}")
        return key

    def _first_shape(self) -> str | None:
        return next(filter(None, map(shape_of, self._objects())), None)

    def _id_of(self, fields: Json) -> Any:
        return fields.get(self._id_key) if self._id_key else take_id(fields)

    def _row(self, index: int, record: Record) -> Row:
        row = Row(index, record.place, b"")
        try:
            row.digest = hashlib.sha256(json.dumps(record.value).encode()).digest()
            if isinstance(record.value, dict):
                row.id = _storable(self._id_of(plain_keys(record.value, "the row")))
            if record.problem:
                raise RowError(record.problem, record.problem_code)
            self._fill(row, plain_keys(record.value, "the row"))
        except RowError as error:
            row.failure = RowFailure(error.code, str(error))
        except RequestError as error:
            row.failure = RowFailure.of(error)
        except RecursionError:
            row.failure = RowFailure("invalid_row", "the row is nested too deeply")
        return row

    def _fill(self, row: Row, fields: Json) -> None:
        outranked = choose_prompt(fields, self._prompt_key) if self._prompt_key else []
        if self._shape == "Alpaca" and "input" in fields:
            fields.setdefault("instruction", "")  # or it would pass for text2text, and get no template
        row.shape = shape_of(fields)
        if row.shape and self.is_openai != (row.shape == OPENAI):
            raise RowError("OpenAI Batch rows and other rows give different output: keep them in separate files")
        if not self._id_key:
            take_id(fields)
        keywords = dict(self._keywords)
        if "seed" in keywords:
            keywords["seed"] = row_seed(keywords["seed"], row.index)
        if row.shape == OPENAI:
            row.translation = self._translate(*_openai_call(fields, keywords))
            row.requests, row.unused = row.translation.requests, [key for key in fields if key != self._id_key]
            return
        if self._as_chat:
            make_chat(fields)
        content = read_example(fields)
        if content.prompt is None:
            self._settle_last_turn(row, content)
        else:
            keywords.pop("chat_template_kwargs", None)
        if content.reference is not None:
            row.kept = {"reference": _storable(content.reference), **row.kept}
        row.unused = [key for key in (*outranked, *content.unused) if key != self._id_key]
        row.requests = [generate_request(content.prompt or content.messages, keywords | content.options)]

    def _settle_last_turn(self, row: Row, content: RowContent) -> None:
        last = content.messages[-1]
        if last["role"] != "assistant":
            return
        # An empty turn is only a place for the answer.
        row.ends_on_assistant = bool(last["content"] or last.get("tool_calls"))
        if row.ends_on_assistant and self._last_turn == "fail":
            raise RowError("the conversation ends on the assistant, and --last-turn is fail", "ends_on_assistant")
        if row.ends_on_assistant and self._last_turn == "continue":
            content.options["continue_final_message"] = True
            return
        content.messages.pop()
        if not content.messages:
            raise RowError("the conversation has nothing but an assistant turn")
        if row.ends_on_assistant:
            [turn] = generate_request([last], {}).chat.messages
            content.reference = turn.content + "".join(part.text for part in turn.content_parts)
            if turn.tool_calls:
                calls = [{"name": call.name, "arguments": call.arguments} for call in turn.tool_calls]
                row.kept["reference_tool_calls"] = calls


def _openai_call(fields: Json, keywords: Json) -> tuple[str, Json]:
    """The route and the body. Flags fill in what a body leaves unset, except that a model's name replaces its own."""
    method, url, body = fields.pop("method", "POST"), fields.pop("url", None), fields.pop("body", None)
    if str(method).strip().upper() != "POST":
        raise RowError(f"method must be POST, not {str(method)[:20]!r}")
    route = "/v1/" + str(url).strip().strip("/").removeprefix("v1/").replace("v2/rerank", "rerank")
    if route not in URLS:
        raise RowError(f"url must be one of {', '.join(URLS)}, not {str(url)[:60]!r}")
    if not isinstance(body, dict):
        raise RowError("body must be a JSON object")
    if _storable(body) != body:
        raise RowError("body has NaN or Infinity, which are not JSON: use null or a number")
    defaults: Json = json.loads(json.dumps(keywords))
    model = {"model": defaults.pop("model")} if "model" in defaults else {}
    if route in (EMBEDDINGS_URL, *RETRIEVAL_URLS):
        defaults = {"priority": defaults.get("priority")}
    elif route == COMPLETIONS_URL:
        defaults.pop("chat_template_kwargs", None)
    elif (top := defaults.pop("logprobs", None)) is not None and body.get("logprobs") is None:
        defaults |= {"logprobs": True, "top_logprobs": top}
    return route, defaults | {key: value for key, value in body.items() if value is not None} | model


def _storable(value: Any) -> Any:
    """Python reads NaN and Infinity, but other readers of the output would not."""
    if isinstance(value, str | int | None):
        return value
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
