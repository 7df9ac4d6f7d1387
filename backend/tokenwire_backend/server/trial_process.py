"""The process that grammars are tried in. It indexes the vocabulary once, and forks for each connection.

A trial compiles the grammar and follows it for some random tokens, since many limits are only met along the way. It
answers with a line that holds the refusal, or "" if there is none. One that exceeds its time or memory dies silently.
"""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import socketserver
import sys
import tempfile
import threading
import time
from dataclasses import dataclass

import msgspec

from tokenwire._common.children import on_parent_exit, read_settings
from tokenwire.errors import RequestError
from tokenwire_backend.engine.request import Grammar
from tokenwire_backend.sampling.grammar_source import TOO_COMPLEX, MatcherFactory, fault_of, unenforceable

_WALK_TOKENS = 24
_WALK_SECONDS = 0.5  # slow masks are no reason to refuse a grammar
_MAX_GROWTH = 512 << 20
_STACK_BYTES = 1 << 20  # less than a server's thread has, so a grammar that would overflow that dies here
_ALLOWED = 200  # in llguidance's logit bias


@dataclass(frozen=True)
class Trial:
    grammar: Grammar
    seconds: float


def try_grammar(factory: MatcherFactory, grammar: Grammar) -> None:
    matcher, rng = factory.build(grammar), random.Random(0)
    deadline = time.process_time() + _WALK_SECONDS
    for _ in range(_WALK_TOKENS):
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped() or time.process_time() > deadline:
            break
        token = allowed.find(_ALLOWED, rng.randrange(len(allowed)))
        matcher.consume_token(token if token >= 0 else allowed.rfind(_ALLOWED))
    if matcher.is_error() and fault_of(matcher) == TOO_COMPLEX:
        raise unenforceable(grammar, TOO_COMPLEX)


class _TrialServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    factory: MatcherFactory | RequestError


class _TrialHandler(socketserver.StreamRequestHandler):
    server: _TrialServer

    def handle(self) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):  # the request was cancelled
            trial = msgspec.json.decode(self.rfile.readline(), type=Trial)
            _limit(trial.seconds)
            threading.stack_size(_STACK_BYTES)
            threading.Thread(target=self._answer, args=[trial.grammar], daemon=True).start()
            self.rfile.read()  # until the server hangs up

    def _answer(self, grammar: Grammar) -> None:
        refusal = ""
        try:
            if isinstance(self.server.factory, RequestError):
                raise self.server.factory
            try_grammar(self.server.factory, grammar)
        except RequestError as error:
            refusal = error.message
        except BaseException as error:  # a panic in llguidance is not an Exception
            refusal = unenforceable(grammar, f"compiling it failed with {type(error).__name__}").message
        self.wfile.write(json.dumps(refusal).encode() + b"\n")


def _limit(seconds: float) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # what Rust prints as it dies is no fault of the server's
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[5]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (used + _MAX_GROWTH, used + _MAX_GROWTH))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF ends a process


def main() -> None:
    settings, folder = read_settings(), tempfile.mkdtemp(prefix="tokenwire-")

    def leave() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    server = _TrialServer(path := os.path.join(folder, "trials"), _TrialHandler)
    on_parent_exit(leave)  # only now, since the socket needs the folder
    try:
        server.factory = MatcherFactory(settings["tokenizer_json"], list(settings["eos_token_ids"]))
    except RequestError as error:
        server.factory = error
    with contextlib.suppress(BrokenPipeError):  # the parent is gone, and `leave` is about to run
        print(path, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
