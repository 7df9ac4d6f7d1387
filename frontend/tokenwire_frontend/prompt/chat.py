"""From a chat request to its prompt's token ids, and to the format of its replies."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tokenwire._common.model_files import ModelFiles
from tokenwire._common.notes import NoteKind, Notes
from tokenwire.errors import RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import ReasoningFormat, ReplyFormat, ToolFormat
from tokenwire_frontend.formats.registry import FALLBACK_TOOL_FORMAT, choose_reasoning_format, choose_tool_format
from tokenwire_frontend.prompt.budget import RenderError
from tokenwire_frontend.prompt.control import ControlTokens, unmask
from tokenwire_frontend.prompt.conversation import Conversation, ToolUse, read_conversation, read_tool_use
from tokenwire_frontend.prompt.diagnose import diagnose
from tokenwire_frontend.prompt.encoder import TextEncoder
from tokenwire_frontend.prompt.images import ChatImage, ChatImages, expand, places_in
from tokenwire_frontend.prompt.options import PromptOptions
from tokenwire_frontend.prompt.templates import ChatTemplate, Rendering, read_flag, refused
from tokenwire_frontend.prompt.variables import fit_variables, with_mapped_effort


@dataclass(frozen=True)
class ChatFormat:
    """A chat template with its control tokens, its tool format and its reasoning format."""

    template: ChatTemplate
    controls: ControlTokens
    tools: ToolFormat | None
    reasoning: ReasoningFormat | None


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    template: pb.Template
    tools: ToolUse | None
    reply_format: ReplyFormat
    images: Sequence[ChatImage] = ()


class ChatRenderer:
    def __init__(
        self,
        files: ModelFiles,
        eos_token_ids: Collection[int],
        options: PromptOptions,
        encoder: TextEncoder,
        image_placeholder: str = "",
    ) -> None:
        self._image_placeholder = image_placeholder
        self._options = options
        self._encoder = encoder
        self._special_tokens = files.special_tokens
        self.formats: dict[str, ChatFormat] = {}
        """By template name. Like transformers, a request with tools gets "tool_use" if there is one."""
        self.summary: list[str] = []
        """Lines for the start-up log."""
        self.problems: list[tuple[str, str]] = []
        """Warnings, each with its kind."""

        templates = _choose(files, options.chat_template)
        self.why_none = "this model has no chat template"
        if templates:
            self.why_none = f"this model has chat templates named {', '.join(templates)}, but no default one"
        for name in ("default", "tool_use"):
            if name not in templates:
                continue
            text, source = templates[name]
            try:
                chat_format = self.formats[name] = self._chat_format(ChatTemplate(text, source, files.special_tokens))
            except RenderError as error:
                self.why_none = f"the chat template ({source}) is not usable: {error}"
                if options.chat_template:
                    raise SetupError(self.why_none) from None
                if name != "default":
                    self.problems.append(("render", self.why_none))
                continue
            self.summary.append(_describe(chat_format))
            self.problems += diagnose(chat_format.template, eos_token_ids, encoder).items()
        if "default" not in self.formats:
            advice = "Completions work, and chat is refused until you pass --chat-template"
            self.problems.append(("no-template", f"{self.why_none}. {advice}"))

    @property
    def identity(self) -> pb.Template | None:
        return next((chat_format.template.identity for chat_format in self.formats.values()), None)

    def format_for(self, chat: pb.Chat) -> ChatFormat:
        chat_format = (self.formats.get("tool_use") if chat.tools else None) or self.formats.get("default")
        if chat_format is None:
            raise RequestError(
                f"{self.why_none}: start the server with --chat-template, or send a prompt instead of messages",
                field="messages",
            )
        return chat_format

    def render(
        self, chat: pb.Chat, limit: int, notes: Notes, *, constrained: bool = False, images: ChatImages | None = None
    ) -> ChatPrompt:
        """`limit` is in tokens. `constrained` says that the request has structured outputs."""
        chat_format = self.format_for(chat)
        conversation = read_conversation(chat, self._options, notes, images)
        tools = read_tool_use(chat, conversation.tools, self._options)
        template = chat_format.template
        variables = with_mapped_effort(conversation.variables, self._options.reasoning_effort_map)
        variables = fit_variables(variables, template.program, notes)
        conversation.variables = (self._options.default_chat_template_kwargs or {}) | variables
        if conversation.tools and not tools and not template.capabilities.tools:
            conversation.tools = ()
            message = "tools was left out: tool_choice is none, and the chat template has no place for tools"
            notes.add(NoteKind.IGNORED_FIELD, "tools", message)
        rendering = template.render_whole(conversation, notes)
        text = rendering.prompt
        self._encoder.refuse_if_far_too_long(text, limit, "messages")
        shown = [images[place] for turn in conversation.turns for place in places_in(turn.parts)] if images else []
        if self._options.allow_control_tokens:
            text = self._with_images(text, shown)
            token_ids = self._encoder.encode(text)
        else:
            text, token_ids = self._encode_as_text(chat_format, conversation, rendering, shown)

        reply_format = _reasoning_at_start(chat_format.reasoning, conversation, text)
        # Where the model's own format is unknown, a grammar can still force calls in a plain one.
        if tools and (chat_format.tools or tools.required or constrained):
            reply_format = replace(
                reply_format,
                tools=chat_format.tools or FALLBACK_TOOL_FORMAT,
                functions={function["name"]: function for function in tools.functions},
                one_call=tools.one_call,
            )
            if not template.capabilities.parallel_calls:
                tools = replace(tools, one_call=True)
        return ChatPrompt(text, token_ids, template.identity, tools, reply_format, shown)

    def tokenize(self, chat: pb.Chat, limit: int, notes: Notes, images: ChatImages | None = None) -> list[int]:
        """Tools that the template has no place for add no tokens. Only a reply would be wrong without them."""
        if chat.tools and not self.format_for(chat).template.capabilities.tools:
            chat = copy.copy(chat)
            chat.ClearField("tools")
            chat.ClearField("tool_choice")
            notes.add(NoteKind.IGNORED_FIELD, "tools", "tools was left out: the chat template has no place for tools")
        return self.render(chat, limit, notes, images=images).token_ids

    def _with_images(self, prompt: str, images: Sequence[ChatImage]) -> str:
        return expand(prompt, self._image_placeholder, images) if images else prompt

    def _encode_as_text(
        self, chat_format: ChatFormat, conversation: Conversation, rendering: Rendering, images: Sequence[ChatImage]
    ) -> tuple[str, list[int]]:
        """The prompt and its ids, with any control token that a user wrote tokenized as plain text."""
        template, controls, text = chat_format.template, chat_format.controls, rendering.prompt
        masked = controls.mask(conversation, self._special_tokens)
        try:
            masked_text = (
                text if masked == conversation else template.render(template.repaired(masked, rendering.repairs))
            )
        except RenderError as error:
            raise refused(unmask(str(error))) from None
        if images:
            masked_text = self._with_images(masked_text, images)
            text = unmask(masked_text)
        template_tokens = controls.pattern.findall(masked_text)
        if masked_text is text or template_tokens == controls.pattern.findall(text):
            token_ids = self._encoder.encode(text)
            # A tokenizer that normalizes may find a control token in text that only resembles it.
            if controls.count(token_ids) <= len(template_tokens):
                return text, token_ids
        return unmask(masked_text), controls.encode(masked_text)

    def _chat_format(self, template: ChatTemplate) -> ChatFormat:
        options, capabilities, tokenizer = self._options, template.capabilities, self._encoder.tokenizer
        tools = choose_tool_format(
            options.tool_call_parser, capabilities.tool_format, lambda text: tokenizer.token_to_id(text) is not None
        )
        reasoning = choose_reasoning_format(options.reasoning_parser, capabilities.reasoning)
        # A template may also build its markup from pieces, as in '<|' + role + '|>'.
        markers = [*ReplyFormat(reasoning, tools=tools).markers, capabilities.sample]
        markers += [each for each in self._special_tokens.values() if isinstance(each, str)]
        return ChatFormat(template, ControlTokens(tokenizer, template.program.literals, markers), tools, reasoning)


def _choose(files: ModelFiles, flag: str | None) -> dict[str, tuple[str, str]]:
    """Each template's text and source, by name."""
    templates, source = files.chat_templates, files.chat_template_source
    if flag and (given := read_flag(flag)):
        templates, source = given, "--chat-template"
    elif flag:
        if flag not in templates:
            names = ", ".join(templates) or "none"
            raise SetupError(f"--chat-template {flag} is not a file, nor one of the model's templates ({names})")
        return {"default": (templates[flag], _source_of(flag, source))}
    return {name: (text, _source_of(name, source)) for name, text in templates.items()}


def _source_of(name: str, source: str) -> str:
    if name == "default":
        return source
    return f"additional_chat_templates/{name}.jinja" if source == "chat_template.jinja" else f"{source}: {name}"


def _describe(chat_format: ChatFormat) -> str:
    identity = chat_format.template.identity
    line = f"chat template: {identity.source} (sha256 {identity.sha256[:12]})"
    if chat_format.tools:
        line += f", tool-call parser: {chat_format.tools.names[0]}"
    elif chat_format.template.capabilities.tools:
        line += ", no tool-call parser (with tool_choice auto, calls come back as text)"
    return line + (f", reasoning in {chat_format.reasoning.open}" if chat_format.reasoning else "")


def _reasoning_at_start(markers: ReasoningFormat | None, conversation: Conversation, prompt: str) -> ReplyFormat:
    """Reads from the end of the prompt whether the reply starts inside its reasoning, may open one, or is past it."""
    if markers is None:
        return ReplyFormat()
    last = conversation.turns[-1]
    own_text = "".join(last.parts) if conversation.continue_final_message and last.role == "assistant" else ""
    if own_text.strip():
        opened = own_text.rfind(markers.open) > own_text.rfind(markers.close)
        return ReplyFormat(markers, reasoning_opened=True) if opened else ReplyFormat()
    end = prompt[-256:].rstrip()
    if end.endswith(markers.close):
        return ReplyFormat()
    return ReplyFormat(markers, reasoning_opened=markers.is_opened_by(end))
