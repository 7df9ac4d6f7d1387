"""The `tokenwire` command.

Each name in COMMANDS is a module here with `configure(parser)` and `run(args) -> exit code`. Only the requested
one is imported, so the frontend and the clients start without torch. The other modules are shared by the commands.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from tokenwire import __version__
from tokenwire._common.flags import with_dashes
from tokenwire.errors import RequestError, SetupError

COMMANDS = {
    "serve": "Serve a model: a frontend and a backend on this machine.",
    "backend": "Run the engine alone, for frontends to connect to.",
    "frontend": "Run the APIs alone, over one or more backends.",
    "inspect": "Say whether `serve` would take a model and flags, and how much memory it needs.",
    "chat": "Chat with a running server in the terminal.",
    "template": "See and compare chat templates, with no server and no weights.",
    "batch": "Run a data set through a model, with every row accounted for.",
    "bench": "Load-test this server or any OpenAI-style one.",
}
_TAKE_VLLM_FLAGS = ("serve", "backend", "frontend", "inspect", "batch")


def main(argv: Sequence[str] | None = None) -> int:
    words = with_dashes(sys.argv[1:] if argv is None else argv)
    try:
        args = _parse(words)
        return int(_command(words[0]).run(args))
    except (SetupError, RequestError) as error:
        print(f"tokenwire {words[0]}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SetupError) else 1
    except KeyboardInterrupt:
        return 130


def _parse(words: list[str]) -> argparse.Namespace:
    if words and words[0] in _TAKE_VLLM_FLAGS:
        from tokenwire.cli.command_line import ServerParser

        server = ServerParser(prog=f"tokenwire {words[0]}", description=COMMANDS[words[0]])
        _command(words[0]).configure(server)
        return server.parse(words[1:])

    parser = argparse.ArgumentParser(prog="tokenwire", description="An LLM inference service.")
    parser.add_argument("--version", action="version", version=f"tokenwire {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            _command(name).configure(command)
    return parser.parse_args(words)


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"tokenwire.cli.{name}")
