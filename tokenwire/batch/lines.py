"""The output's lines, in our form and in OpenAI's. This is a stored format: see docs/batch.md before changing it.

A line depends only on its row and the tokens. Clocks, the server's request ids and cache counts are left out,
so that a seeded run gives the same bytes however often it was interrupted.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenwire.batch.rows import Row, RowFailure, RowResponse
from tokenwire.batch.shapes import Json
from tokenwire.client._requests import message_dict
from tokenwire.errors import ErrorCode
from tokenwire.v1 import inference_pb2 as pb

_STATUSES = {ErrorCode.INVALID: 400, ErrorCode.NOT_FOUND: 404, ErrorCode.TOO_LARGE: 413, ErrorCode.FAILED: 500}
_OPENAI_ID = "batch_req_"
# `str.splitlines` breaks at the first three, and a terminal obeys the controls. UTF-8 has no surrogates.
_ESCAPED = re.compile("[\u2028\u2029\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class SavedLine:
    """What resuming needs to know of a line."""

    index: int
    id: Any
    failure: RowFailure | None


def answer_line(row: Row, responses: Sequence[RowResponse]) -> bytes:
    if row.translation:
        return _openai_line(row, status=200, body=_repeatable(row.translation.reply(responses), row.index))
    [response] = responses
    assert isinstance(response, pb.GenerateResponse)
    line = {"index": row.index, "id": row.id, "outputs": [_output(choice) for choice in response.choices], **row.kept}
    if response.prompt_token_ids:
        line["prompt_token_ids"] = list(response.prompt_token_ids)
    line["usage"] = {
        key: getattr(response.usage, key) for key in ("prompt_tokens", "completion_tokens", "total_tokens")
    }
    return _encode(line)


def _repeatable(body: dict[str, Any], index: int) -> dict[str, Any]:
    """Replaces what would differ between two runs: ids, times and the count of cached tokens."""
    body["usage"].pop("prompt_tokens_details", None)
    if "created" in body or "results" in body:
        body["id"] = f"{body['id'].partition('-')[0]}-{index}"
    if "created" in body:
        body["created"] = 0
    if body.get("object") == "response":
        body |= {"id": f"resp_{index}", "created_at": 0, "completed_at": None}
        body["usage"]["input_tokens_details"]["cached_tokens"] = 0
        for at, item in enumerate(body["output"]):
            item["id"] = f"{item['id'].partition('_')[0]}_{index}_{at}"
    return body


def error_line(row: Row, failure: RowFailure, *, openai: bool) -> bytes:
    error = {"code": failure.code, "message": failure.message}
    if not openai:
        return _encode({"index": row.index, "id": row.id, "error": error})
    status = next((status for code, status in _STATUSES.items() if code == failure.code), None)
    if status is None:
        return _openai_line(row, error=error)
    kind = {404: "not_found_error", 500: "server_error"}.get(status, "invalid_request_error")
    return _openai_line(row, status=status, body={"error": {**error, "type": kind, "param": failure.field or None}})


def read_line(line: bytes, *, openai: bool) -> SavedLine | None:
    """None for anything that is not one of our lines."""
    try:
        fields = json.loads(line)
        if openai:
            index, row_id = int(fields["id"].removeprefix(_OPENAI_ID)), fields["custom_id"]
            error = fields["error"] or fields["response"]["body"].get("error")
        else:
            index, row_id = fields["index"], fields["id"]
            error = None if "outputs" in fields else fields["error"]
        failure = None if error is None else RowFailure(str(error["code"]), str(error["message"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return SavedLine(index, row_id, failure) if type(index) is int else None


def is_torn_line(data: bytes, *, openai: bool) -> bool:
    """Whether this could be what a kill or a power cut left of a line. The latter can leave zeros."""
    opening = f'{{"id": "{_OPENAI_ID}'.encode() if openai else b'{"index": '
    return opening.startswith(data.partition(b"\0")[0][: len(opening)])


def _output(choice: pb.Choice) -> Json:
    output: Json = {
        "text": choice.text,
        "finish_reason": pb.FinishReason.Name(choice.finish_reason).removeprefix("FINISH_REASON_").lower(),
        "seed": choice.seed,
    }
    output |= {key: value for key, value in message_dict(choice).items() if key not in ("role", "content")}
    if choice.token_ids:
        output["token_ids"] = list(choice.token_ids)
    if choice.logprobs:
        output["logprobs"] = [
            {**_logprob(position.token), "top": [_logprob(each) for each in position.top]}
            for position in choice.logprobs
        ]
    return output


def _logprob(entry: pb.Logprob) -> Json:
    return {"token_id": entry.token_id, "text": entry.text, "logprob": entry.logprob}


def _openai_line(row: Row, *, status: int = 0, body: Json | None = None, error: Json | None = None) -> bytes:
    response = {"status_code": status, "request_id": f"req_{row.index}", "body": body} if status else None
    return _encode({"id": f"{_OPENAI_ID}{row.index}", "custom_id": row.id, "response": response, "error": error})


def _encode(line: Json) -> bytes:
    text = json.dumps(line, ensure_ascii=False)
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"
