"""A request for one reply to a transcript, translated to `tokenwire.v1` by the code that chat completions use."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenwire._common.json_reader import JsonReader, refuse
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents.transcript import Transcript
from tokenwire_frontend.api.openai.bodies import ChatFields, GenerationFields, ResponseFormat
from tokenwire_frontend.api.openai.chat import to_chat
from tokenwire_frontend.api.openai.requests import as_sent, prompt_settings, set_transfer_params
from tokenwire_frontend.api.openai.sampling import to_sampling

_CHAT_ONLY_OUTPUTS = (
    *("echo", "prompt_logprobs", "logprob_token_ids"),
    *("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"),
)
_POSITION = re.compile(r"\b(messages|tools)\[(\d+)\](?:\.\w+(?:\[\d+\])?)*")


class AgentFields(GenerationFields):
    """The fields that these APIs take from chat completions, such as `seed`, `top_k` and `priority`."""

    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def leave_out_outputs(self, reader: JsonReader, names: Iterable[str]) -> None:
        unset = AgentFields()
        for name in names:
            if (value := getattr(self, name)) is not False and value != getattr(unset, name):
                reader.leave_out(name, "only /v1/chat/completions has a place for it in the reply")
            setattr(self, name, getattr(unset, name))

    def set_format(self, given: ResponseFormat | None, field: str) -> None:
        if given is None:
            return
        if given.type == "json_schema" and given.schema is None and given.json_schema is None:
            refuse(f"{field}.schema", "is required: a JSON schema")
        if self.response_format not in (None, given):
            refuse(field, "and response_format each set the answer's form; keep one")
        self.response_format = given


@dataclass(frozen=True)
class AgentRequest:
    request: pb.GenerateRequest
    fields: AgentFields
    prewarm: bool
    """The client wants its prompt cached, and no reply."""
    _names: Mapping[str, str]
    _paths: Mapping[str, Sequence[str]]

    @classmethod
    def of(
        cls,
        transcript: Transcript,
        fields: AgentFields,
        names: Mapping[str, str],
        *,
        tool_choice: Any,
        parallel_tool_calls: bool | None,
        prewarm: bool,
    ) -> Self:
        """`tool_choice` is in a chat's form. `names` has this API's names for a chat's fields."""
        reader = transcript.reader
        if fields.n not in (None, 1):
            refuse("n", "must be 1 here: /v1/chat/completions gives several choices")
        fields.leave_out_outputs(reader, _CHAT_ONLY_OUTPUTS)
        chat_fields = ChatFields(
            messages=[],
            tools=transcript.tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=fields.add_generation_prompt,
            continue_final_message=fields.continue_final_message,
            chat_template_kwargs=fields.chat_template_kwargs,
            reasoning_effort=fields.reasoning_effort,
            enable_thinking=fields.enable_thinking,
        )
        chat_names: dict[str, str] = {}
        sampling = to_sampling(reader, fields, chat_names)
        if prewarm:
            sampling.max_tokens = 1
        request = pb.GenerateRequest(chat=to_chat(reader, chat_fields), sampling=sampling, **prompt_settings(fields))
        request.chat.messages.extend(draft.finished() for draft in transcript.messages)
        set_transfer_params(request, fields, reader, chat_names)
        request.notes.extend(reader.notes)
        own_names = {**names, **{inner: names.get(outer, outer) for inner, outer in chat_names.items()}}
        paths = {"messages": [draft.path for draft in transcript.messages], "tools": transcript.tool_paths}
        return cls(request, fields, prewarm, own_names, paths)

    def as_sent(self, error: RequestError) -> RequestError:
        """The service names the chat's messages and fields. This names the parts of the request that they came from."""

        def path(found: re.Match[str]) -> str:
            paths, index = self._paths[found[1]], int(found[2][:9])
            return paths[index] if index < len(paths) else found[0]

        is_own_note = any(error.message.endswith(note.message) for note in self.request.notes)
        if error.code is not ErrorCode.INVALID or is_own_note:
            return error
        message, field = _POSITION.sub(path, error.message), _POSITION.sub(path, error.field)
        renamed = RequestError(message, field=field)
        return renamed if _POSITION.match(error.field) else as_sent(renamed, self._names)

    def note_as_sent(self, note: pb.Note) -> pb.Note:
        renamed = self.as_sent(RequestError(note.message, field=note.field))
        return pb.Note(kind=note.kind, field=renamed.field, message=renamed.message)
