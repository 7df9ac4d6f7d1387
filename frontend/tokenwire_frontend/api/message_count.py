"""Refuses a body with too many messages before an API spends seconds on reading each of them."""

import contextlib

import msgspec

from tokenwire._common.input_size import check_json_size
from tokenwire_frontend.prompt.limits import at_most


class _Skipped(msgspec.Struct, gc=False):
    """Any JSON object. Its content is not decoded."""


class _Conversation(msgspec.Struct):
    messages: list[_Skipped] = []
    input: list[_Skipped] = []  # in the Responses API


def check_message_count(body: bytes, max_messages: int) -> None:
    check_json_size(body)
    with contextlib.suppress(msgspec.DecodeError, RecursionError):  # a body of another shape is its API's to judge
        found = msgspec.json.decode(body, type=_Conversation)
        at_most(len(found.messages), max_messages, "entries", "messages", "--max-messages")
        at_most(len(found.input), max_messages, "entries", "input", "--max-messages")
