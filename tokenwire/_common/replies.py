"""Joins the messages of a stream. Every whole reply, on any route, is made this way."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tokenwire.v1 import inference_pb2 as pb

Piece = TypeVar("Piece", pb.Choice, pb.ToolCall)


def join(pieces: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    """The whole reply, with its choices and their tool calls in index order. Takes linear time."""
    whole = pb.GenerateResponse()
    # Merging appends lists and keeps the last value that is set, which is right for all but the choices.
    for piece in pieces:
        whole.MergeFrom(piece)
    choices = [_join_choice(group) for group in _by_index(whole.choices)]
    del whole.choices[:]
    whole.choices.extend(choices)
    return whole


def _join_choice(pieces: Sequence[pb.Choice]) -> pb.Choice:
    whole = pb.Choice()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning_content = "".join(piece.reasoning_content for piece in pieces)
    calls = [_join_call(group) for group in _by_index(whole.tool_calls)]
    del whole.tool_calls[:]
    whole.tool_calls.extend(calls)
    return whole


def _join_call(pieces: Sequence[pb.ToolCall]) -> pb.ToolCall:
    whole = pb.ToolCall()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.arguments = "".join(piece.arguments for piece in pieces)
    return whole


def _by_index(pieces: Iterable[Piece]) -> list[list[Piece]]:
    groups: dict[int, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.index, []).append(piece)
    return [groups[index] for index in sorted(groups)]
