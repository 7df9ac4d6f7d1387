"""A chat template: where it comes from, and how a conversation becomes its prompt with nothing lost."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenwire._common.notes import NoteKind, Notes
from tokenwire.errors import RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.prompt.audit import DropDetector, DroppedFields
from tokenwire_frontend.prompt.budget import RenderError, RenderLimitError
from tokenwire_frontend.prompt.capabilities import probe
from tokenwire_frontend.prompt.conversation import Conversation, Turn
from tokenwire_frontend.prompt.repairs import REPAIRS, Repair, wrap_broken_arguments
from tokenwire_frontend.prompt.sandbox import SandboxedTemplate
from tokenwire_frontend.prompt.template_input import template_variables

_CUT = f"c{secrets.token_hex(6)}"
_MAX_TEMPLATE_BYTES = 1 << 20


@dataclass(frozen=True)
class Rendering:
    """The outcome of rendering a conversation with some repairs."""

    repairs: Sequence[Repair]
    prompt: str
    dropped: DroppedFields
    refusal: str | None = None
    """The template's error, if it raised one."""

    @property
    def is_whole(self) -> bool:
        return self.refusal is None and not self.dropped.essential


class ChatTemplate:
    def __init__(self, text: str, source: str, special_tokens: Mapping[str, Any]) -> None:
        """Raises RenderError if the template cannot be compiled, or passes a limit on the smallest input."""
        self.text = text
        self.identity = pb.Template(source=source, sha256=hashlib.sha256(text.encode()).hexdigest())
        self.program = SandboxedTemplate(text)
        self._special_tokens = special_tokens
        self.capabilities = probe(self.program, special_tokens)

    @property
    def variables(self) -> frozenset[str]:
        """What the template reads that `chat_template_kwargs` can set."""
        given = {"messages", "tools", "add_generation_prompt", *self._special_tokens}
        return self.program.inputs - given

    def render_whole(self, conversation: Conversation, notes: Notes) -> Rendering:
        """Renders with as few repairs as it takes to lose nothing. Refuses the conversation if none are enough."""
        try:
            rendering = self._with_fewest_repairs(conversation)
        except RenderLimitError as error:
            raise refused(str(error)) from None
        self.repaired(conversation, rendering.repairs, notes)
        for field in rendering.dropped.incidental:
            notes.add(NoteKind.IGNORED_FIELD, field, f"{field} was left out: the chat template has no place for it")
        return rendering

    def repaired(
        self, conversation: Conversation, repairs: Sequence[Repair], notes: Notes | None = None
    ) -> Conversation:
        def tell(turn: Turn, what: str) -> None:
            if notes is not None:
                notes.add(NoteKind.ADAPTED_MESSAGE, f"messages[{turn.index}]", f"messages[{turn.index}] {what}")

        for repair in repairs:
            conversation = repair(conversation, self.capabilities, tell)
        return conversation

    def render(self, conversation: Conversation) -> str:
        if not conversation.continue_final_message:
            return self.program.render({**self._special_tokens, **template_variables(conversation, self.capabilities)})
        # A marker is appended to the message, and the prompt is cut there. If the space after the marker is gone,
        # the template trims messages, so the prompt is trimmed too.
        *turns, last = conversation.turns
        turns.append(replace(last, parts=[*last.parts[:-1], f"{last.parts[-1]}{_CUT} "]))
        whole = self.render(replace(conversation, turns=turns, continue_final_message=False))
        before, found, after = whole.rpartition(_CUT)
        if not found:
            raise RenderError("it leaves out the message that continue_final_message should continue")
        return before if after.startswith(" ") else before.rstrip()

    def _with_fewest_repairs(self, conversation: Conversation) -> Rendering:
        """Adds repairs until the prompt is whole, then takes back each earlier one that turns out not to be needed."""
        first = best = self._try(conversation, [wrap_broken_arguments])
        for repair in REPAIRS:
            if best.is_whole or ("tools[0]" in best.dropped.essential and not self.capabilities.tools):
                break
            current = self.repaired(conversation, best.repairs)
            if self.repaired(current, [repair]) != current:
                best = self._try(conversation, [*best.repairs, repair])
        if not best.is_whole:
            if essential := best.dropped.essential or first.dropped.essential:
                raise self._dropped(essential[0], conversation)
            raise refused(first.refusal or "")
        for repair in reversed(best.repairs[1:-1]):
            if (fewer := self._try(conversation, [each for each in best.repairs if each is not repair])).is_whole:
                best = fewer
        return best

    def _try(self, conversation: Conversation, repairs: Sequence[Repair]) -> Rendering:
        """Raises only RenderLimitError."""
        try:
            prompt = self.render(self.repaired(conversation, repairs))
            return Rendering(repairs, prompt, self._audit(replace(conversation, continue_final_message=False), repairs))
        except RenderLimitError:
            raise
        except RenderError as error:
            return Rendering(repairs, "", DroppedFields([], []), str(error))

    def _audit(self, conversation: Conversation, repairs: Sequence[Repair]) -> DroppedFields:
        try:
            detector = DropDetector(conversation)
            return detector.dropped(self.render(self.repaired(detector.tagged, repairs)))
        except RenderLimitError:
            raise
        except RenderError:
            detector = DropDetector(conversation, functions=False)
            return detector.dropped(self.render(self.repaired(detector.tagged, repairs)))

    def _dropped(self, field: str, conversation: Conversation) -> RequestError:
        what, fix = field, "remove it"
        if field.startswith("tools") and not self.capabilities.tools:
            what, field, fix = "tools, as it has no support for them", "tools", "remove them"
        elif field.startswith("messages"):
            turn = conversation.turns[int(field[len("messages[") : field.index("]")])]
            beside = " with tool calls" if turn.calls and field.endswith("content") else ""
            what, fix = f"{field} (in a message of role {turn.role}{beside})", "move or remove it"
        return RequestError(
            f"the chat template would drop {what}: {fix}, or serve with another --chat-template", field=field
        )


def refused(reason: str) -> RequestError:
    return RequestError(f"the chat template cannot render these messages: {reason[:500]}", field="messages")


def read_flag(value: str, flag: str = "--chat-template") -> dict[str, str] | None:
    """The templates, by name, in a file or in the value itself. None if the value may be the name of a model's own."""
    path = Path(value)
    if "{{" in value or "{%" in value:
        templates, where = {"default": value}, flag
    elif value.replace("_", "").replace("-", "").isalnum() and len(value) < 256 and not path.is_file():
        return None
    else:
        templates, where = _read_file(path, flag), f"{flag} {value}"
    for text in templates.values():
        try:
            text.encode()
            uses_messages = "messages" in SandboxedTemplate(text).names
        except (RenderError, UnicodeError) as error:
            raise SetupError(f"{where} is not a valid Jinja template: {error}") from None
        if not uses_messages:
            raise SetupError(f"{where} is not a chat template: it never reads `messages`")
    return templates


def _read_file(path: Path, flag: str) -> dict[str, str]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(64 * _MAX_TEMPLATE_BYTES if path.suffix == ".json" else _MAX_TEMPLATE_BYTES + 1)
    except OSError as error:
        raise SetupError(
            f"{flag} {path}: {error.strerror}. Give a Jinja file, a template's text, or a template's name"
        ) from None
    except UnicodeError:
        raise SetupError(f"{flag} {path} is not UTF-8 text: save it as UTF-8") from None
    if path.suffix != ".json":
        if len(text) > _MAX_TEMPLATE_BYTES or "\0" in text:
            raise SetupError(f"{flag} {path} is not a chat template: it must be UTF-8 text of at most 1 MiB")
        return {"default": text}
    try:
        found = json.loads(text)["chat_template"]
        templates = {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}
    except (ValueError, LookupError, TypeError, RecursionError):
        templates = {}
    if not templates or not all(isinstance(each, str) for each in (*templates, *templates.values())):
        raise SetupError(f'{flag} {path} must be JSON with a "chat_template", like tokenizer_config.json')
    return templates
