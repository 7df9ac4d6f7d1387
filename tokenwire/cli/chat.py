"""`tokenwire chat`: a streaming conversation in the terminal.

Only the answer goes to stdout, so a script can take it. Reasoning and notes go to stderr.
"""

import argparse
import contextlib
import os
import sys
from dataclasses import dataclass
from typing import Any

from tokenwire._common.flags import add_flags, flag, read_flags
from tokenwire._common.replies import join
from tokenwire._common.terminal import printable
from tokenwire.client import Client
from tokenwire.client._flags import NO_SERVER_HINT, ConnectionOptions, SamplingOptions
from tokenwire.client._requests import message_dict
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb

HELP = "/clear forgets the conversation, /prompt shows it as the model does, and /exit or Ctrl-D leaves."


@dataclass(frozen=True)
class ChatCommandOptions:
    system: str | None = flag(None, "A system prompt")
    adapter: str | None = flag(None, "The LoRA adapter to talk to", metavar="NAME", aliases=["model"])
    seed: int | None = flag(None, "The same seed gives the same replies", low=-(2**63), high=2**63 - 1)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("message", nargs="*", help="Reply to this and exit; `-` stands for all of standard input")
    for options in (ChatCommandOptions, ConnectionOptions, SamplingOptions):
        add_flags(parser, options)


def run(args: argparse.Namespace) -> int:
    options = read_flags(args, ChatCommandOptions)
    keywords = {**read_flags(args, SamplingOptions).keywords(), "model": options.adapter, "seed": options.seed}
    system_messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    with read_flags(args, ConnectionOptions).connect(Client) as client:
        model = _model_name(client)
        try:
            if args.message:
                text = " ".join(sys.stdin.read() if word == "-" else word for word in args.message)
                _reply(client, [*system_messages, {"role": "user", "content": text}], keywords)
                return 0
            _print_note(f"Talking to {options.adapter or model}. {HELP}")
            return _converse(client, system_messages, keywords)
        except UnicodeError as error:
            raise SetupError(f"the terminal's encoding does not fit the text: set PYTHONUTF8=1 ({error})") from None
        except BrokenPipeError:  # as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1


def _model_name(client: Client) -> str:
    try:
        info = client.model_info(timeout=20)
    except RequestError as error:
        hint = "Give the key with --api-key" if error.code is ErrorCode.UNAUTHENTICATED else NO_SERVER_HINT
        raise SetupError(f"{printable(error.message)}\n{hint}.") from None
    if not info.HasField("template"):
        raise SetupError(f"{printable(info.model)} has no chat template: start its server with --chat-template FILE")
    return info.model


def _converse(client: Client, system_messages: list[dict[str, Any]], keywords: dict[str, Any]) -> int:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    history, failed = system_messages, False
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            line = "/exit"
        try:
            match line.strip():
                case "/exit" | "/quit":
                    return int(failed and not interactive)
                case "/clear":
                    history = system_messages
                case "/prompt":
                    print(printable(client.render(history, **keywords).prompt) if history else "", flush=True)
                case "/help":
                    _print_note(HELP)
                case "":
                    pass
                case _:
                    # A turn joins the history only with its whole answer, so roles keep alternating.
                    asked = [*history, {"role": "user", "content": line}]
                    history = [*asked, message_dict(_reply(client, asked, keywords))]
        except RequestError as error:
            failed = True
            _print_note(f"error: {error}\nThat turn was dropped. /clear starts afresh.")
        except KeyboardInterrupt:
            if not interactive:
                raise
            _print_note("Stopped. That turn was dropped.")


def _reply(client: Client, messages: list[dict[str, Any]], keywords: dict[str, Any]) -> pb.Choice:
    chunks = []
    reasoning = answering = False
    try:
        with client.stream(messages, **keywords) as stream:
            for chunk in stream:
                chunks.append(chunk)
                for note in chunk.notes:
                    _print_note(f"note: {note.message}")
                for choice in chunk.choices:
                    if choice.reasoning_content:
                        _print_note(choice.reasoning_content, end="")
                        reasoning = True
                    if choice.text:
                        if reasoning:
                            _print_note("")
                        print(printable(choice.text), end="", flush=True)
                        reasoning, answering = False, True
    finally:
        if reasoning:
            _print_note("")
        if answering:
            print(flush=True)
    whole = join(chunks).choices[0]
    if whole.finish_reason == pb.FINISH_REASON_LENGTH:
        _print_note("[cut off by --max-tokens or the end of the context]")
    return whole


def _print_note(text: str, end: str = "\n") -> None:
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{printable(text)}\x1b[0m" if dim else printable(text), end=end, file=sys.stderr, flush=True)
