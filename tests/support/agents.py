"""One tool in each API's form, and readers that check replies against the openai and anthropic packages' own types."""

import dataclasses
import functools
import json
import re

import pydantic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.fake_backend import byte_files
from tests.support.text import PARAMETERS

KEY, MODEL = "secret", "org/fake"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
RESPONSES_TOOL = {"type": "function", "name": "wx", "description": "The weather.", "parameters": PARAMETERS}
MESSAGES_TOOL = {"name": "wx", "description": "The weather.", "input_schema": PARAMETERS}

_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one as <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{%- if reasoning_effort is defined %}Effort: {{ reasoning_effort }}
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def agent_files():
    return dataclasses.replace(byte_files(), chat_templates={"default": _TEMPLATE})


def called(name="wx", **arguments):
    """A call as the model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def prompt_of(submit):
    return "".join(map(chr, submit.prompt_token_ids)).replace("\u0100", "<|im_start|>").replace("\u0101", "<|im_end|>")


def rendered(http, body, **params):
    """/v1/render's reply, with each note as its kind and field."""
    response = http.post("/v1/render", json=body, params=params)
    assert response.status_code == 200, response.text
    return response.json() | {"notes": [(note["kind"], note["field"]) for note in response.json()["notes"]]}


@functools.cache
def _adapter(kind):
    return pydantic.TypeAdapter(kind)


def validated(kind, value):
    """The packages build replies without checking them. This checks, and coerces nothing."""
    _adapter(kind).validate_json(json.dumps(value), strict=True)
    return value


def events_in(text):
    events = []
    for name, data in re.findall(r"^event: (.*)\ndata: (.*)\n\n", text, re.MULTILINE):
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    assert len(events) == len(re.findall(r"^data: ", text, re.MULTILINE))
    return [event for event in events if event["type"] != "ping"]


def response_events(text):
    events = [validated(ResponseStreamEvent, event) for event in events_in(text)]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def message_events(text):
    return [validated(ErrorResponse if e["type"] == "error" else RawMessageStreamEvent, e) for e in events_in(text)]


def kinds(events):
    """The events' types in order, with each run of one type given once."""
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for at, name in enumerate(names) if name not in names[at - 1 : at]]


def _post(http, path, body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response


def response_both_ways(http, body):
    """The response and its events, having checked that the deltas, the last event and the whole reply agree."""
    body = {"seed": 1} | body
    whole = validated(Response, _post(http, RESPONSES, body).json())
    events = response_events(_post(http, RESPONSES, body | {"stream": True}).text)
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        if item["type"] != "tool_search_call":
            text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
            assert "".join(event.get("delta", "") for event in own) == text
    assert [item | {"id": ""} for item in output] == [item | {"id": ""} for item in whole["output"]]
    assert events[-1]["type"] == f"response.{whole['status']}"
    return whole, events


def message_both_ways(http, body):
    """The message and its events, having checked that the events add up to it."""
    body = {"seed": 1, "max_tokens": 500} | body
    whole = validated(Message, _post(http, MESSAGES, body).json())
    events = message_events(_post(http, MESSAGES, body | {"stream": True}).text)
    blocks = [dict(event["content_block"]) for event in events if event["type"] == "content_block_start"]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        block, (key,) = blocks[event["index"]], event["delta"].keys() - {"type"}
        block[key] = block.get(key, "") + event["delta"][key]
    for block in (block for block in blocks if block["type"] == "tool_use"):
        text = block.pop("partial_json")
        block["input"] = json.loads(text) if text.endswith("}") else {"raw_arguments": text}
    assert blocks == whole["content"]
    assert events[-2]["delta"] == {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    assert events[-2]["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    return whole, events
