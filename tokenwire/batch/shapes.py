"""The shapes that a data set's rows come in, each read into one `RowContent`.

A row's keys decide its shape. Each reader pops the keys that it uses, so that the rest can be reported.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

OPENAI = "OpenAI Batch"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "function_call")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "ipython"), "tool"),
}
_ID_KEYS = ("custom_id", "id", "conversation_id")
_CHAT_OPTIONS = ("tool_choice", "parallel_tool_calls", "chat_template_kwargs")
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")


class RowError(Exception):
    """A row cannot become a request."""

    def __init__(self, message: str, code: str = "invalid_row") -> None:
        super().__init__(message)
        self.code = code


@dataclass
class RowContent:
    prompt: str | list[int] | None = None
    messages: list[Json] = field(default_factory=list)
    options: Json = field(default_factory=dict)  # keywords for the client
    reference: Any = None
    unused: list[str] = field(default_factory=list)  # keys


def plain_key(key: str) -> str:
    return key.strip().lower()


def plain_keys(value: Any, what: str) -> Json:
    """A copy of an object with its keys in lower case and its nulls, which tables leave in exports, dropped."""
    if not isinstance(value, dict):
        raise RowError(f"{what} must be a JSON object, not {_kind(value)}")
    fields = {plain_key(key): each for key, each in value.items() if each is not None}
    if "input" in fields and "instruction" in value:
        fields.setdefault("instruction", "")  # null or not, this key tells Alpaca from text2text
    # A key that is already plain wins over its twin in another case.
    return fields | {key: value[key] for key in fields if value.get(key) is not None}


def take_id(fields: Json) -> Any:
    for key in _ID_KEYS:
        if key in fields:
            return fields.pop(key)
    return None


def choose_prompt(fields: Json, key: str) -> list[str]:
    """Makes `key` the row's prompt. Returns the keys that were removed, because they would have outranked it."""
    if key not in fields:
        raise RowError(f"the row has no value for {key}")
    name = key if key in _SHAPES else "prompt"
    chosen = fields.pop(key)
    removed = [each for each in PROMPT_KEYS[: PROMPT_KEYS.index(name) + 1] if fields.pop(each, None) is not None]
    fields[name] = chosen
    return removed


def make_chat(fields: Json) -> None:
    """Makes a text prompt a user's message."""
    key = next((key for key in PROMPT_KEYS if key in fields), None)
    if key and _SHAPES[key][1] is _prompt and isinstance(fields[key], str) and fields[key]:
        fields[key] = [{"role": "user", "content": fields[key]}]


def shape_of(fields: Json) -> str | None:
    shape = next((name for key, (name, _) in _SHAPES.items() if key in fields), None)
    hints = sum(key in fields for key in ("custom_id", "method", "url", "body"))
    return OPENAI if hints >= 2 and (shape is None or isinstance(fields.get("body"), dict)) else shape


def read_example(fields: Json) -> RowContent:
    for key, (_, read) in _SHAPES.items():
        if key in fields:
            content = read(fields, key)
            if content.reference is None:
                content.reference = fields.pop("reference", None)
            content.unused += fields
            return content
    found = f"has a value only for {', '.join(list(fields)[:8])}" if fields else "has no values"
    raise RowError(f"the row needs one of the keys {', '.join(_SHAPES)} or body, and {found}")


def _chat(fields: Json, key: str) -> RowContent:
    content = RowContent()
    turns = _decoded(fields.pop(key))
    if not isinstance(turns, list) or not turns:
        raise RowError(f"{key} must be a list of one or more messages, not {_kind(turns)}")
    content.messages = [_message(turn, f"{key}[{at}]", content.unused) for at, turn in enumerate(turns)]
    _link_calls(content.messages)
    return _with_context(content, fields)


def _alpaca(fields: Json, key: str) -> RowContent:
    history = _decoded(fields.pop("history", None)) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise RowError("history must be a list of [instruction, output] pairs")
    question = "\n".join(filter(None, (_text(fields, key), _text(fields, "input"))))
    if not question:
        raise RowError("instruction and input are both empty")
    messages = [
        {"role": role, "content": content}
        for pair in (*history, (question, _text(fields, "output")))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _with_context(RowContent(messages=messages), fields)


def _prompt(fields: Json, key: str) -> RowContent:
    given = fields[key]
    if isinstance(given, list) and given and isinstance(given[0], dict):
        content = _chat(fields, key)
    elif isinstance(given, str) or (isinstance(given, list) and all(type(each) is int for each in given)):
        if not given:
            raise RowError(f"{key} is empty")
        content = RowContent(prompt=fields.pop(key))
    else:
        raise RowError(f"{key} must be a string or a list of token ids, not {_kind(given)}")
    content.reference = next(
        (fields.pop(name) for name in ("output", "completion", "response") if name in fields), None
    )
    return content


_SHAPES: dict[str, tuple[str, Callable[[Json, str], RowContent]]] = {
    "messages": ("chat", _chat),
    "conversations": ("ShareGPT", _chat),
    "instruction": ("Alpaca", _alpaca),
    "prompt": ("prompt", _prompt),
    "input": ("text2text", _prompt),
    "text": ("text_only", _prompt),
}
PROMPT_KEYS = tuple(_SHAPES)  # of several in a row, the first decides its shape


def _with_context(content: RowContent, fields: Json) -> RowContent:
    """Adds the row's system prompt, tools and chat options."""
    system = [_text(fields, "system")]
    tools = _decoded(fields.pop("tools" if "tools" in fields else "functions", None)) or []
    for tool in map(_decoded, tools if isinstance(tools, list) else [tools]):
        if isinstance(tool, str):  # LMFlow allows a description in prose, which no template takes as a tool
            system.append(tool)
        elif isinstance(tool, dict):
            wrapped = tool if "function" in tool else {"type": "function", "function": tool}
            content.options.setdefault("tools", []).append(wrapped)
        else:
            raise RowError(f"each of tools must be a JSON object or a string, not {_kind(tool)}")
    opening = {"role": "system", "content": "\n\n".join(filter(None, system))}
    if opening["content"] and content.messages[0] != opening:
        content.messages.insert(0, opening)
    content.options |= {name: fields.pop(name) for name in _CHAT_OPTIONS if name in fields}
    return content


def _message(turn: Any, where: str, unused: list[str]) -> Json:
    fields = plain_keys(turn, where)
    given = fields.pop("role" if "role" in fields else "from", None)
    if given is None:
        raise RowError(f'{where} has no "role" or "from"')
    role = _ROLES.get(str(given).strip().lower())
    if role is None:
        raise RowError(f"{where} has the unknown role {str(given)[:40]!r}: use system, user, assistant or tool")
    message = {"role": role, "content": fields.pop("content" if "content" in fields else "value", None)}
    message |= {key: fields.pop(key) for key in _MESSAGE_KEYS if fields.get(key)}
    if fields.get("function_call") and "tool_calls" not in message:
        message["tool_calls"] = [fields.pop("function_call")]
    unused += [f"{key} in a message" for key in fields if fields[key] not in ("", [])]
    if role == "function" and "name" in message:  # OpenAI's older word for a result; LMFlow's for a call
        message["role"] = "tool"
    elif role in ("function", "function_call"):
        calls = _decoded(message["content"])
        message |= {"role": "assistant", "content": None, "tool_calls": calls if isinstance(calls, list) else [calls]}
    elif role == "tool" and isinstance(message["content"], dict):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    if "tool_calls" in message:
        calls = message["tool_calls"]
        if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            raise RowError(f'{where} must give each call as a JSON object: {{"name": ..., "arguments": ...}}')
        message["tool_calls"] = [dict(call) for call in calls]
    elif message["content"] is None and role != "assistant":
        raise RowError(f'{where} has no "content" or "value"')
    return message


def _link_calls(messages: list[Json]) -> None:
    """Gives ids to calls and results that have none. Results answer the latest calls in order."""
    waiting: list[Any] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                count += 1
                call["id"] = call.get("id") or f"call{count:05}"  # Mistral's templates demand nine letters or digits
            waiting = [call["id"] for call in reversed(calls)]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop())


def _decoded(value: Any) -> Any:
    """The list or object that a string spells, and otherwise the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError as error:
            raise RowError(f"the string {value[:40]!r} should hold JSON and does not: {error}") from None
    return value


def _text(fields: Json, key: str) -> str:
    value = fields.pop(key, "")
    if value != value:  # NaN, which is how pandas writes an empty cell
        return ""
    if not isinstance(value, str | int | float):
        raise RowError(f"{key} must be a string, not {_kind(value)}")
    return value if isinstance(value, str) else json.dumps(value)


def _kind(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
    return "an empty list" if value == [] else names.get(type(value), "a number")
