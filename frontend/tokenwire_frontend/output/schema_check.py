"""Finds what a reply must have checked: the answers and calls whose schemas the grammar did not fully enforce."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenwire.v1 import inference_pb2 as pb


class SchemaCheck(NamedTuple):
    field: str
    title: str
    schema: str


class Verdict(NamedTuple):
    fault: str | None
    out_of_time: bool = False


@dataclass
class ReplySchemas:
    answer: SchemaCheck | None = None
    calls: dict[str, SchemaCheck] = field(default_factory=dict)
    """By the function's name."""

    def __bool__(self) -> bool:
        return bool(self.answer or self.calls)


class OutputCollector:
    """Joins the deltas of each choice of one reply."""

    def __init__(self, schemas: ReplySchemas, echoed_chars: int) -> None:
        self._schemas = schemas
        self._echoed_chars = echoed_chars
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self._calls: defaultdict[int, dict[int, tuple[str, list[str]]]] = defaultdict(dict)

    def finished(self, response: pb.GenerateResponse) -> Iterator[tuple[SchemaCheck, str]]:
        """Takes the reply's next message, and gives the outputs that must pass before it may be sent."""
        for choice in response.choices:
            self._texts[choice.index].append(choice.text)
            for call in choice.tool_calls:
                self._calls[choice.index].setdefault(call.index, (call.name, []))[1].append(call.arguments)
            if not choice.finish_reason:
                continue
            text, calls = "".join(self._texts.pop(choice.index)), self._calls.pop(choice.index, {})
            outputs = [(self._schemas.calls.get(name), "".join(arguments)) for name, arguments in calls.values()]
            for check, output in outputs or [(self._schemas.answer, text[self._echoed_chars :])]:
                # "length" already says that an output is cut off. One that looks whole might still be used.
                if check and (choice.finish_reason != pb.FINISH_REASON_LENGTH or _looks_whole(output)):
                    yield check, output


def _looks_whole(output: str) -> bool:
    try:
        return isinstance(json.loads(output), dict | list | str)
    except (ValueError, RecursionError):
        return False
