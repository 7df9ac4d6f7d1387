"""`tokenwire template`: the prompts that a server would build, from the same code, with no server and no weights."""

import argparse
import dataclasses
import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenwire._common.checkpoint import locate, read_config_json, read_model_files
from tokenwire._common.flags import add_flags, flag, read_flags
from tokenwire._common.json_reader import JsonReader
from tokenwire._common.model_files import ModelFiles
from tokenwire._common.terminal import printable
from tokenwire.errors import RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.requests import read_chat
from tokenwire_frontend.core.served_model import ServedModel
from tokenwire_frontend.prompt.display import LEGEND, DisplayedPrompt, describe_capabilities, first_difference
from tokenwire_frontend.prompt.options import PromptOptions
from tokenwire_frontend.prompt.templates import read_flag

_ACTIONS = {
    "show": "Print the template, its source and hash, and what it can do.",
    "render": "Print a conversation's prompt, with control tokens and whitespace made visible, and its ids.",
    "check": "Print the warnings that a server would log about the template. Exits 1 if there are any.",
    "diff": "Compare prompts with those of another template, another checkpoint or a text. Exits 1 if they differ.",
}
_WARNINGS = ("generation-prompt", "stop-token", "render", "no-template")
_SERVER_ONLY = (
    "generation_config",
    "override_generation_config",
    "served_model_name",
    "max_n",
    "max_logprobs",
    "max_stop_strings",
    "max_tokenize_tokens",
    "enable_prompt_token_ids",
)

_USER = {"role": "user", "content": "What is the capital of France?"}
_TURNS = [_USER, {"role": "assistant", "content": "It is Paris."}]
_CALL = {"id": "abcdef123", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": _PARAMETERS}}
_CALLED = [{"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "tool_call_id": "abcdef123", "content": "21"}]
_SAMPLES: dict[str, dict[str, Any]] = {
    "a user message": {"messages": [_USER]},
    "a system message": {"messages": [{"role": "system", "content": "Be brief."}, _USER]},
    "a finished turn": {"messages": _TURNS},
    "a second turn, with spaces around it": {"messages": [*_TURNS, {"role": "user", "content": " And of Italy?\n"}]},
    "tools": {"messages": [_USER], "tools": [_TOOL]},
    "a tool call and its result": {"messages": [_USER, *_CALLED], "tools": [_TOOL]},
}


@dataclasses.dataclass(frozen=True)
class _ModelOptions:
    model: str = flag("", "A hub name or a folder; it needs a tokenizer but no weights", metavar="MODEL")
    revision: str | None = flag(None, "A branch, tag or commit of the hub model", metavar="REVISION")


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    each = {name: actions.add_parser(name, help=text, description=text) for name, text in _ACTIONS.items()}
    for action in each.values():
        action.add_argument("positional_model", nargs="?", metavar="MODEL", help="The same as --model")
        add_flags(action, _ModelOptions)
        add_flags(action, PromptOptions, skip=_SERVER_ONLY)
    for action in (each["show"], each["render"]):
        form = action.add_mutually_exclusive_group()
        form.add_argument("--json", action="store_true", help="Print JSON")
        form.add_argument("--raw", action="store_true", help="Print the exact text and nothing else")
    each["check"].add_argument(
        "--allow", action="append", default=[], choices=_WARNINGS, help="A kind of warning that does not fail the check"
    )
    other = each["diff"].add_mutually_exclusive_group(required=True)
    other.add_argument("--against-template", metavar="TEMPLATE", help="Another template, given like --chat-template")
    other.add_argument("--against-model", metavar="MODEL", help="Another checkpoint, with its tokenizer and template")
    other.add_argument("--against-text", metavar="FILE", help="The text that training rendered for --messages")
    for action in (each["render"], each["diff"]):
        given = action.add_mutually_exclusive_group()
        given.add_argument(
            "--messages",
            metavar="FILE",
            help="A list of messages or a chat request as JSON, or several as JSON Lines: a file, - or the JSON itself",
        )
        given.add_argument("--message", metavar="TEXT", help="One user message")
        action.add_argument("--tools", metavar="FILE", help="A JSON list of tools: a file or the JSON itself")
        action.add_argument("--chat-template-kwargs", metavar="JSON", help="More variables for the template")
        action.add_argument("--add-generation-prompt", action=argparse.BooleanOptionalAction, help="As in a request")
        action.add_argument("--continue-final-message", action="store_true", default=None, help="As in a request")


def run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.positional_model and args.model:
        raise SetupError("the model is given twice: use MODEL or --model")
    args.model = args.positional_model or args.model
    where, options = read_flags(args, _ModelOptions), read_flags(args, PromptOptions)
    # Check the arguments first, since the tokenizer takes seconds to load.
    chats = _read_chats(args) if args.action in ("render", "diff") else {}
    if options.chat_template:
        read_flag(options.chat_template)
    files, config = _read_model(where.model, where.revision)
    served = ServedModel.without_backend(where.model, files, config, options)
    if args.action == "check":
        return _check(served, args.allow)
    if not served.chat.formats:
        raise SetupError(f"{served.chat.why_none}: give one with --chat-template")
    if args.action == "show":
        return _show(served, files, args)
    if args.action == "render":
        return _render(served, chats, args)
    if args.against_text is not None:
        return _diff_text(served, chats, _read_text(args.against_text, "--against-text"))
    if args.against_model is not None:
        files, config = _read_model(args.against_model, None)
    elif (
        not read_flag(args.against_template, "--against-template") and args.against_template not in files.chat_templates
    ):
        raise SetupError(f"--against-template {args.against_template} is not a file, nor a template of the model")
    theirs = dataclasses.replace(options, chat_template=args.against_template)
    other = ServedModel.without_backend(where.model, files, config, theirs)
    if not other.chat.formats:
        raise SetupError(f"--against-model {args.against_model}: {other.chat.why_none}")
    return _diff(served, other, chats)


def _show(served: ServedModel, files: ModelFiles, args: argparse.Namespace) -> int:
    chat_formats = list(served.chat.formats.values())
    if args.raw:
        _write_exactly(chat_formats[0].template.text)
        return 0
    for chat_format in chat_formats:
        template, abilities = chat_format.template, describe_capabilities(chat_format)
        facts = {"source": template.identity.source, "sha256": template.identity.sha256}
        if args.json:
            print(json.dumps(facts | {"abilities": abilities, "template": template.text}))
            continue
        if len(files.chat_templates) > 1:
            facts["model's templates"] = ", ".join(files.chat_templates)
        for name, value in (facts | abilities).items():
            print(f"{name + ':':20}{value}")
        print(f"\n{template.text}\n")
    for warning in served.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return 0


def _check(served: ServedModel, allowed: list[str]) -> int:
    print("\n".join(served.summary))
    for kind, warning in served.chat.problems:
        print(f"{'allowed' if kind in allowed else 'warning'} [{kind}]: {warning}")
    failed = any(kind not in allowed for kind, _ in served.chat.problems)
    if not failed:
        print("ok")
    return int(failed)


def _render(served: ServedModel, chats: dict[str, pb.Chat], args: argparse.Namespace) -> int:
    if args.raw and len(chats) > 1:
        raise SetupError(f"--raw prints one prompt, and --messages has {len(chats)} conversations: use --json")
    for name, chat in chats.items():
        try:
            rendered, tokens = _prompt(served, chat)
        except RequestError as error:
            raise RequestError(f"{name}: {error}") from None
        _print_notes(rendered.notes)
        template = {"source": rendered.template.source, "sha256": rendered.template.sha256}
        if args.raw:
            _write_exactly(rendered.prompt)
        elif args.json:
            print(json.dumps({"prompt": rendered.prompt, "token_ids": tokens.ids, "template": template}))
        else:
            print(f"{name}, by {template['source']} (sha256 {template['sha256'][:12]})\n{LEGEND}\n")
            print(tokens.visible(lines=True).removesuffix("\n"))
            print(f"\n{len(tokens.ids)} tokens: {tokens.ids}")
    return 0


def _diff(served: ServedModel, other: ServedModel, chats: dict[str, pb.Chat]) -> int:
    compared, different = 0, 0
    for name, chat in chats.items():
        sides, refusals = {}, {}
        for label, model in (("serving", served), ("other", other)):
            try:
                sides[label] = _prompt(model, chat)[1]
            except RequestError as error:
                refusals[label] = error.message
        if not sides:
            print(f"{name}: not compared, as both refuse it: {refusals['serving']}")
            continue
        difference = "".join(f"only {label} refuses it: {why}" for label, why in refusals.items())
        difference = difference or first_difference(sides) or ""
        compared, different = compared + 1, different + bool(difference)
        print(f"{name}: {difference or 'same'}")
    if not compared:
        raise SetupError("neither template renders any of the conversations, so nothing was compared")
    print(f"{different} of {compared} conversations differ ({LEGEND})" if different else "no difference")
    return int(different > 0)


def _diff_text(served: ServedModel, chats: dict[str, pb.Chat], text: str) -> int:
    (chat,) = chats.values()
    try:
        ours = _prompt(served, chat)[1]
    except RequestError as error:
        raise SetupError(f"nothing was compared: {error}") from None
    difference = first_difference({"serving": ours, "text": dataclasses.replace(ours, ids=served.encoder.encode(text))})
    print(f"{difference}\n({LEGEND})" if difference else f"no difference in {len(ours.ids)} tokens")
    return int(difference is not None)


def _prompt(served: ServedModel, chat: pb.Chat) -> tuple[pb.RenderResponse, DisplayedPrompt]:
    prepared = served.prepare(pb.GenerateRequest(chat=chat), seed=0)
    return prepared.render(), DisplayedPrompt(
        prepared.token_ids, served.detokenizer, served.chat.format_for(chat).controls.texts
    )


def _read_model(model: str, revision: str | None) -> tuple[ModelFiles, dict[str, Any]]:
    folder = locate(model, revision)
    return read_model_files(folder), read_config_json(folder)


def _read_chats(args: argparse.Namespace) -> dict[str, pb.Chat]:
    bodies: dict[str, Any] = _SAMPLES if args.action == "diff" else dict([next(iter(_SAMPLES.items()))])
    if args.message is not None:
        bodies = {"the conversation": [{"role": "user", "content": args.message}]}
    elif args.messages is not None:
        values = _read_json_values(args.messages, "--messages")
        if len(values) == 1 and isinstance(values[0], list) and values[0]:
            values = values[0]  # a data set in one array, or the messages of one conversation
        if not any(isinstance(each, list) or (isinstance(each, dict) and "messages" in each) for each in values):
            values = [values]
        bodies = {f"conversation {at}" if len(values) > 1 else "the conversation": v for at, v in enumerate(values, 1)}
    if getattr(args, "against_text", None) is not None and len(bodies) != 1:
        raise SetupError("--against-text needs the one conversation that the text was rendered from: give --messages")

    overrides = {name: getattr(args, name) for name in ("add_generation_prompt", "continue_final_message")}
    if args.tools is not None:
        tools = _read_json_values(args.tools, "--tools")
        overrides["tools"] = tools[0] if len(tools) == 1 and isinstance(tools[0], list) else tools
    if args.chat_template_kwargs is not None:
        overrides["chat_template_kwargs"] = _read_json_values(args.chat_template_kwargs, "--chat-template-kwargs")[0]
    chats = {}
    for name, body in bodies.items():
        fields = body if isinstance(body, dict) else {"messages": body}
        for message in fields["messages"] if isinstance(fields.get("messages"), list) else ():
            if isinstance(message, dict):
                message.pop("weight", None)  # in training data, it only says which turns count in the loss
        reader = JsonReader()
        try:
            chat = chats[name] = read_chat(fields | {k: v for k, v in overrides.items() if v is not None}, reader)
        except (RequestError, UnicodeError, RecursionError) as error:
            raise SetupError(f"{name} is not in the form of OpenAI's chat API: {error}") from None
        _print_notes(reader.notes)
        # Training adds no generation prompt after a final assistant turn.
        finished = bool(chat.messages) and chat.messages[-1].role == "assistant"
        if args.action == "diff" and finished and not chat.HasField("add_generation_prompt"):
            chat.add_generation_prompt = False
    return chats


def _read_json_values(value: str, flag: str) -> list[Any]:
    text = (value if value.lstrip().startswith(("[", "{")) else _read_text(value, flag)).rstrip()
    values: list[Any] = []
    at, decoder = 0, json.JSONDecoder()
    try:
        while at < len(text) or not values:
            while text[at : at + 1].isspace():
                at += 1
            found, at = decoder.raw_decode(text, at)
            values.append(found)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{flag} is not valid JSON: {error}") from None
    return values


def _read_text(path: str, flag: str) -> str:
    try:
        text = (sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{flag} {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{flag} {path} is not UTF-8 text: save it as UTF-8") from None
    return text


def _print_notes(notes: Iterable[pb.Note]) -> None:
    for note in notes:
        print(f"note: {printable(note.message)}", file=sys.stderr)


def _write_exactly(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
