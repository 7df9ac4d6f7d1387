"""A Messages body, translated to `tokenwire.v1`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire._common.json_reader import JsonReader, refuse
from tokenwire._common.notes import NoteKind
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents.request import AgentRequest
from tokenwire_frontend.api.agents.transcript import NO_FILES, Part, Transcript, read_typed, unpack_reasoning
from tokenwire_frontend.api.anthropic import bodies
from tokenwire_frontend.api.anthropic.tools import ToolCatalog
from tokenwire_frontend.api.openai.requests import Body

BlockTypes = Mapping[str, type[bodies.ContentBlock]]

_TEXT: BlockTypes = {"text": bodies.TextBlock}
_READABLE: BlockTypes = {
    **_TEXT,
    "image": bodies.ImageBlock,
    "document": bodies.DocumentBlock,
    "search_result": bodies.SearchResultBlock,
}
_IN_RESULT: BlockTypes = {**_READABLE, "tool_reference": bodies.ToolReferenceBlock}
_BY_ROLE: Mapping[str, BlockTypes] = {
    "system": {**_TEXT, "tool_addition": bodies.ToolAdditionBlock, "tool_removal": bodies.ToolRemovalBlock},
    "user": {**_READABLE, "tool_result": bodies.ToolResultBlock},
    "assistant": {
        **_TEXT,
        "thinking": bodies.ThinkingBlock,
        "redacted_thinking": bodies.RedactedThinkingBlock,
        "tool_use": bodies.ToolUseBlock,
    },
}
_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "chat_template_kwargs.enable_thinking": "thinking",
}
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SAYS_ERROR = re.compile(r"\s*(<tool_use_error>|error\b)", re.IGNORECASE)


@dataclass(frozen=True)
class MessagesRequest:
    agent: AgentRequest
    hides_thinking: bool


def read_messages(body: Body) -> MessagesRequest:
    reader = JsonReader()
    fields = reader.read(reader.parse(body), bodies.MessagesBody)
    transcript, tools = Transcript(reader), ToolCatalog(reader, fields.tools)
    _HistoryReader(transcript, tools).read(fields)
    _read_settings(reader, fields)
    choice = fields.tool_choice or bodies.ToolChoiceFields(type="auto")
    if choice.type == "tool" and not choice.name:
        refuse("tool_choice.name", "is required: the name of one of the tools")
    tools.load(choice.name)
    tools.add_to(transcript)
    _continue_a_prefill(transcript, fields)
    agent = AgentRequest.of(
        transcript,
        fields,
        _NAMES,
        tool_choice={"type": choice.type, "name": choice.name} if fields.tool_choice else None,
        parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
        prewarm=fields.max_tokens == 0,
    )
    agent.request.sampling.clamp_max_tokens = True
    return MessagesRequest(agent, hides_thinking=fields.thinking is not None and fields.thinking.display == "omitted")


def has_messages_shape(body: Mapping[str, Any]) -> bool:
    """Whether a body with `messages` has something that only this API has."""

    def objects(holder: Mapping[str, Any], key: str) -> Iterator[dict[str, Any]]:
        return (
            (each for each in holder[key] if isinstance(each, dict)) if isinstance(holder.get(key), list) else iter(())
        )

    blocks = (block for message in objects(body, "messages") for block in objects(message, "content"))
    return (
        any(body.get(key) is not None for key in ("system", "output_config", "output_format", "anthropic_version"))
        or any("input_schema" in tool for tool in objects(body, "tools"))
        or any(block.get("type") in ("tool_use", "tool_result", "redacted_thinking", "document") for block in blocks)
    )


def _read_settings(reader: JsonReader, fields: bodies.MessagesBody) -> None:
    """Moves this API's settings to the fields that a chat has for them."""
    if isinstance(fields.metadata, dict):
        fields.user = fields.user or fields.metadata.get("user_id")
    fields.set_format(fields.output_format, "output_format")
    fields.set_format(fields.output_config.format, "output_config.format")
    for config in (fields.output_config, *(message.output_config for message in fields.messages)):
        if config and config.effort:
            fields.reasoning_effort = config.effort
    if thinking := fields.thinking:
        fields.enable_thinking = thinking.type != "disabled"
        if thinking.type == "between_tools":
            reader.notes.add(NoteKind.ADAPTED_VALUE, "thinking.type", "thinking.type between_tools was read as enabled")
        if thinking.display in ("updates", "titles"):
            reader.leave_out("thinking.display", "thinking comes whole, or is omitted")
    fields.leave_out_outputs(reader, ("logprobs", "top_logprobs"))


def _continue_a_prefill(transcript: Transcript, fields: bodies.MessagesBody) -> None:
    """In this API, a conversation that ends with the assistant's text asks the model to go on from there."""
    if fields.continue_final_message is None and fields.add_generation_prompt is None and transcript.messages:
        last = transcript.messages[-1]
        if last.role == "assistant" and not last.calls:
            if last.parts or last.reasoning:
                fields.continue_final_message = True
            else:
                transcript.messages.pop()


class _HistoryReader:
    def __init__(self, transcript: Transcript, tools: ToolCatalog) -> None:
        self._transcript, self._tools, self._reader = transcript, tools, transcript.reader

    def read(self, fields: bodies.MessagesBody) -> None:
        self._system(fields.system, "system", "system")
        if not fields.messages:
            refuse("messages", "is empty: give at least one message")
        last_user = max((at for at, message in enumerate(fields.messages) if message.role == "user"), default=0)
        for at, message in enumerate(fields.messages):
            path = f"messages[{at}]"
            if message.role == "user":
                self._user(message.content, path)
            elif message.role == "assistant":
                self._assistant(message.content, path)
            elif message.clear_at == "never" or at > last_user:
                self._system(message.content, path, f"{path}.content")

    def _system(self, content: bodies.Content, path: str, content_path: str) -> None:
        texts = []
        for block_path, block in self._blocks(content, content_path, _BY_ROLE["system"]):
            if isinstance(block, bodies.ToolAdditionBlock | bodies.ToolRemovalBlock):
                self._tools.change(block, block_path)
                continue
            text, found = _BILLING_LINE.subn("", self._text(block, block_path))
            if found:
                message = f"the billing header in {block_path} was left out: it varies, which spoils the prefix cache"
                self._reader.notes.add(NoteKind.ADAPTED_MESSAGE, block_path, message)
            texts.append(text)
        if any(texts):
            self._transcript.add_message(path, "system", [text for text in texts if text])

    def _user(self, content: bodies.Content, path: str) -> None:
        """Each result becomes a message of its own. They go before the text, since they must follow their calls."""
        texts, has_results = list[Part](), False
        for block_path, block in self._blocks(content, f"{path}.content", _BY_ROLE["user"]):
            if isinstance(block, bodies.ToolResultBlock):
                self._transcript.add_result(block_path, block.tool_use_id, self._result(block, block_path))
                has_results = True
            else:
                texts.append(self._part(block, block_path))
        if any(texts) or not has_results:
            self._transcript.add_message(path, "user", texts)

    def _assistant(self, content: bodies.Content, path: str) -> None:
        texts: list[str] = []
        for block_path, block in self._blocks(content, f"{path}.content", _BY_ROLE["assistant"]):
            if isinstance(block, bodies.TextBlock):
                texts.append(block.text)
            elif isinstance(block, bodies.ToolUseBlock):
                if texts:
                    self._transcript.add_answer(path, texts)
                    texts = []
                self._transcript.add_call(path, block.id, block.name, block.input)
                self._tools.load(block.name)
            elif isinstance(block, bodies.ThinkingBlock) and (
                reasoning := block.thinking or unpack_reasoning(block.signature)
            ):
                self._transcript.add_reasoning(path, reasoning)
            else:
                self._reader.leave_out(block_path, "it holds no thinking that this server can read")
        messages = self._transcript.messages
        if texts or not messages or messages[-1].role != "assistant":
            self._transcript.add_answer(path, texts)

    def _result(self, result: bodies.ToolResultBlock, path: str) -> list[Part]:
        texts: list[Part] = []
        for block_path, value in _entries(result.content, f"{path}.content"):
            if what := _unreadable(value):
                texts.append(self._transcript.placeholder(block_path, what))
            elif isinstance(block := self._block(value, block_path, _IN_RESULT), bodies.ToolReferenceBlock):
                self._tools.load(block.tool_name)
                texts.append(f"The tool {block.tool_name} is now available.")
            else:
                texts.append(self._part(block, block_path))
        first = texts[0] if texts and isinstance(texts[0], str) else ""
        if (result.is_error or result.status == "failed") and not _SAYS_ERROR.match(first):
            others = texts[1:] if texts[:1] == [first] else texts
            texts = [f"Error: {first}", *others]
            message = f'{path} is an error, so its text now starts with "Error: ": chat templates have no mark for that'
            self._reader.notes.add(NoteKind.ADAPTED_MESSAGE, f"{path}.is_error", message)
        if result.status == "running":
            self._reader.leave_out(f"{path}.status", "the model sees the result as final")
        return texts

    def _part(self, block: bodies.ContentBlock, path: str) -> Part:
        if not isinstance(block, bodies.ImageBlock):
            return self._text(block, path)
        return pb.Image(url=block.source.url if block.source.type == "url" else f"data:;base64,{block.source.data}")

    def _text(self, block: bodies.ContentBlock, path: str) -> str:
        """A document or a search result is its heading lines, and then its text."""
        if isinstance(block, bodies.DocumentBlock):
            lines = [block.title, block.context, block.source.data]
            inner = self._blocks(block.source.content, f"{path}.source.content", _TEXT)
        elif isinstance(block, bodies.SearchResultBlock):
            lines, inner = [block.title, block.source], self._blocks(block.content, f"{path}.content", _TEXT)
        else:
            assert isinstance(block, bodies.TextBlock)
            return block.text
        return "\n".join(filter(None, [*lines, *(self._text(each, at) for at, each in inner)]))

    def _blocks(
        self, content: bodies.Content, path: str, types: BlockTypes
    ) -> Iterator[tuple[str, bodies.ContentBlock]]:
        return ((at, self._block(value, at, types)) for at, value in _entries(content, path))

    def _block(self, value: Any, path: str, types: BlockTypes) -> bodies.ContentBlock:
        if isinstance(value, str):
            return bodies.TextBlock(text=value)
        if what := _unreadable(value):
            refuse(path, f"is {what}, and {NO_FILES}")
        return read_typed(self._reader, value, path, types, {}, f"a block here is one of {', '.join(types)}")


def _entries(content: bodies.Content, path: str) -> list[tuple[str, Any]]:
    if isinstance(content, str):
        return [(path, content)]
    return [(f"{path}[{at}]", value) for at, value in enumerate(content)]


def _unreadable(block: Any) -> str | None:
    """What a block is, if it is neither text nor an image."""
    match block:
        case {"type": "image", "source": {"type": "file"}} | {
            "type": "document",
            "source": {"type": "base64" | "url" | "file"},
        }:
            return "a file"
    return None
