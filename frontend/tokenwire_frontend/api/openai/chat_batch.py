"""The body of /v1/chat/completions/batch: a chat completion's, whose `messages` is a list of conversations."""

from dataclasses import replace
from typing import Any

import msgspec

from tokenwire._common.json_reader import JsonReader, refuse, shown
from tokenwire._common.messages import read_message
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai import bodies
from tokenwire_frontend.api.openai.requests import Body, CompletionRequest, chat_completion, check_copies
from tokenwire_frontend.core.media import is_data_url
from tokenwire_frontend.prompt.limits import MAX_PROMPTS, at_most


def read_chat_batch(body: Body, max_messages: int) -> CompletionRequest:
    """`max_messages` is for all conversations together."""
    reader = JsonReader()
    chat, fields = reader.read_both(reader.parse(body), bodies.ChatFields, bodies.ChatCompletionBody)
    conversations = chat.messages
    _check_shape(conversations)
    at_most(sum(map(len, conversations)), max_messages, "messages in all", "messages", "--max-messages")
    if fields.kv_transfer_params and fields.kv_transfer_params.prompt_token_ids:
        refuse("kv_transfer_params.prompt_token_ids", "is a single prompt: send it to /v1/chat/completions")

    settings = chat_completion(reader, msgspec.structs.replace(chat, messages=[]), fields)
    (shared,) = settings.requests
    shared.ClearField("notes")
    check_copies(shared, len(conversations), "messages")
    requests = [
        pb.GenerateRequest(chat=_read_conversation(reader, messages, f"messages[{index}]"))
        for index, messages in enumerate(conversations)
    ]
    for request in requests:
        request.MergeFrom(shared)
    requests[0].notes.extend(reader.notes)
    return replace(settings, requests=requests, is_chat_batch=True)


def _check_shape(conversations: list[Any]) -> None:
    if not 1 <= len(conversations) <= MAX_PROMPTS:
        refuse("messages", f"has {len(conversations)} conversations; send from 1 to {MAX_PROMPTS} at a time")
    for index, messages in enumerate(conversations):
        if not isinstance(messages, list):
            refuse(f"messages[{index}]", f"must be a conversation, which is a list of messages; got {shown(messages)}")
        if not messages:
            refuse(f"messages[{index}]", "is empty: give at least one message")


def _read_conversation(reader: JsonReader, messages: list[Any], path: str) -> pb.Chat:
    chat = pb.Chat(messages=[read_message(reader, each, f"{path}[{at}]") for at, each in enumerate(messages)])
    # The limit on the body then bounds the images of the whole batch.
    for at, message in enumerate(chat.messages):
        if any(part.image.url and not is_data_url(part.image.url) for part in message.content_parts):
            refuse(f"{path}[{at}].content", "has an image to fetch: in a batch, send each image as a data URL")
    return chat
