"""Joins the chunks of a stream. Every non-streaming reply, on any route, is built this way."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tokenwire.v1 import inference_pb2 as pb

Delta = TypeVar("Delta", pb.Choice, pb.ToolCall)


def join(chunks: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    """The whole reply, with its choices and their tool calls in index order. Takes linear time."""
    whole = pb.GenerateResponse()
    # MergeFrom appends repeated fields and overwrites scalars. Only the choices need more than that.
    for chunk in chunks:
        whole.MergeFrom(chunk)
    choices = [_join_choice(group) for group in _by_index(whole.choices)]
    del whole.choices[:]
    whole.choices.extend(choices)
    return whole


def _join_choice(chunks: Sequence[pb.Choice]) -> pb.Choice:
    whole = pb.Choice()
    for chunk in chunks:
        whole.MergeFrom(chunk)
    whole.text = "".join(chunk.text for chunk in chunks)
    whole.reasoning_content = "".join(chunk.reasoning_content for chunk in chunks)
    calls = [_join_call(group) for group in _by_index(whole.tool_calls)]
    del whole.tool_calls[:]
    whole.tool_calls.extend(calls)
    return whole


def _join_call(chunks: Sequence[pb.ToolCall]) -> pb.ToolCall:
    whole = pb.ToolCall()
    for chunk in chunks:
        whole.MergeFrom(chunk)
    whole.arguments = "".join(chunk.arguments for chunk in chunks)
    return whole


def _by_index(chunks: Iterable[Delta]) -> list[list[Delta]]:
    groups: dict[int, list[Delta]] = {}
    for chunk in chunks:
        groups.setdefault(chunk.index, []).append(chunk)
    return [groups[index] for index in sorted(groups)]
