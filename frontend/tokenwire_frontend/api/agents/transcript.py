"""A conversation that arrives as typed blocks, gathered into the messages and tools of a chat."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tokenwire._common.json_reader import JsonObject, JsonReader, refuse, shown
from tokenwire._common.messages import spaced_json
from tokenwire._common.notes import NoteKind
from tokenwire.v1 import inference_pb2 as pb

Json = dict[str, Any]
Part = str | pb.Image
S = TypeVar("S", bound=JsonObject)

NO_FILES = "this server reads only text and images"
_PACKED = "tokenwire.1."


@dataclass
class DraftMessage:
    """A message that blocks are still joining. Its texts stay in pieces, so that many blocks cost linear time."""

    path: str
    role: str
    parts: list[list[str] | pb.Image] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[pb.ToolCall] = field(default_factory=list)
    call_id: str | None = None

    def finished(self) -> pb.Message:
        parts = [
            pb.ContentPart(text="".join(each)) if isinstance(each, list) else pb.ContentPart(image=each)
            for each in self.parts
        ]
        is_plain = len(parts) == 1 and not parts[0].HasField("image")
        return pb.Message(
            role=self.role,
            content=parts[0].text if is_plain else None,
            content_parts=None if is_plain else parts,
            reasoning_content="\n\n".join(self.reasoning) or None,
            tool_calls=self.calls,
            tool_call_id=self.call_id,
        )


class Transcript:
    """Each method takes the `path` of a block in the request, so that errors and notes can name it as it was sent."""

    def __init__(self, reader: JsonReader) -> None:
        self.reader = reader
        self.messages: list[DraftMessage] = []
        self.tools: list[Json] = []
        self.tool_paths: list[str] = []

    def add_message(self, path: str, role: str, parts: Sequence[Part], call_id: str | None = None) -> None:
        """A message of any role but the assistant's, whose turn comes in several blocks."""
        self.messages.append(
            DraftMessage(
                path, role, [[each] if isinstance(each, str) else each for each in parts or [""]], call_id=call_id
            )
        )

    def add_result(self, path: str, call_id: str, parts: Sequence[Part]) -> None:
        self.add_message(path, "tool", parts, call_id)

    def add_reasoning(self, path: str, text: str) -> None:
        self._assistant_turn(path, after_text=False).reasoning.append(text)

    def add_answer(self, path: str, texts: Sequence[str]) -> None:
        """Text that follows a call continues the text before it, as it does in a chat completion's `content`."""
        turn = self._assistant_turn(path, after_text=False)
        if turn.parts and texts and isinstance(last := turn.parts[-1], list):
            last.append(texts[0])
            texts = texts[1:]
        turn.parts += ([text] for text in texts if text)

    def add_call(self, path: str, call_id: str, name: str, arguments: str | Json) -> None:
        text = arguments if isinstance(arguments, str) else spaced_json(arguments, path)
        self._assistant_turn(path, after_text=True).calls.append(pb.ToolCall(id=call_id, name=name, arguments=text))

    def add_tool(self, path: str, name: str, description: str | None, schema: Json | None, strict: bool | None) -> None:
        """Templates print a tool's JSON, so its keys get the order that models are trained on."""
        function = {"name": name, "description": description, "parameters": schema, "strict": strict}
        given = {key: value for key, value in function.items() if value is not None}
        self.tools.append({"type": "function", "function": given})
        self.tool_paths.append(path)

    def placeholder(self, path: str, what: str) -> str:
        """Stands for a tool's result that is a file. Refusing it would end the agent's session for good."""
        self.reader.notes.add(NoteKind.ADAPTED_MESSAGE, path, f"{path} was replaced by a remark: {NO_FILES}")
        return f"[The tool returned {what}, which you cannot read.]"

    def _assistant_turn(self, path: str, *, after_text: bool) -> DraftMessage:
        """The last message if the block can join it, or else a new one. Nothing may come between calls and results."""
        last = self.messages[-1] if self.messages else None
        if not (last and last.role == "assistant" and (after_text or last.calls or not last.parts)):
            self.messages.append(DraftMessage(path, "assistant"))
        return self.messages[-1]


def read_typed(
    reader: JsonReader, value: Any, path: str, structs: Mapping[str, type[S]], why_not: Mapping[str, str], advice: str
) -> S:
    """Reads an object by its `type`, which defaults to the first in `structs`.

    Any other type is refused, with its reason in `why_not` or else with `advice`.
    """
    kind = value.get("type") if isinstance(value, dict) else None
    if kind is None:
        return reader.read(value, next(iter(structs.values())), path)
    if not isinstance(kind, str) or kind not in structs:
        refuse(f"{path}.type", f"is {shown(kind)}, which is not supported: {why_not.get(str(kind), advice)}")
    return reader.read({key: each for key, each in value.items() if key != "type"}, structs[kind], path)


def pack_reasoning(text: str) -> str:
    """Reasoning as an opaque string, for a client to send back. This is an encoding: it hides nothing."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for a string that another server made."""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""
