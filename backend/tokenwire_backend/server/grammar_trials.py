"""Tries each new grammar in another process before this one compiles it.

llguidance cannot be interrupted, and a short grammar can take it minutes or gigabytes. A process can be given limits,
and can be ended when its request is cancelled. A trial first runs in the quick lane. If it runs out of time there, it
starts again in the slow lane, so costly grammars wait only for each other. In each lane, tenants take turns.
"""

import asyncio
import hashlib
import json
from collections import OrderedDict
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from tokenwire._common.children import Child
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.engine.request import Grammar, Tenant
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.grammar_source import TOO_COMPLEX, unenforceable
from tokenwire_backend.server.trial_process import Trial

# In seconds of CPU time.
_QUICK_SECONDS = 0.2
_SLOW_SECONDS = 5.0

_REMEMBERED_GRAMMARS = 4096
_FEW_LITERALS = 4096  # characters of choices, which are cheap whatever they are


class _Outcome(NamedTuple):
    refusal: str
    is_costly: bool


class _Lane:
    def __init__(self, width: int, seconds: float) -> None:
        self.seconds = seconds
        self.places = asyncio.Semaphore(width)
        self.turns: WeakValueDictionary[Tenant, asyncio.Lock] = WeakValueDictionary()
        """A tenant has one trial at a time that holds a place or waits for one."""


class GrammarTrials:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._settings = {"tokenizer_json": compiler.tokenizer_json, "eos_token_ids": compiler.eos_token_ids}
        self._quick, self._slow = _Lane(4, _QUICK_SECONDS), _Lane(1, _SLOW_SECONDS)
        self._outcomes: OrderedDict[bytes, _Outcome] = OrderedDict()
        self._child: Child | None = None
        self._started: asyncio.Future[str] | None = None

    def warm_up(self) -> asyncio.Future[str]:
        """Starts the process that trials are forked from, unless it is running. The result is its socket's path."""
        if self._started is None or (self._started.done() and not self._is_running):
            self._started = asyncio.get_running_loop().run_in_executor(None, self._spawn)
        return self._started

    def close(self) -> None:
        if self._child:
            self._child.stop()

    async def judge(self, grammar: Grammar, tenant: Tenant) -> bool:
        """Returns whether the grammar is costly to compile. Raises if it cannot be enforced."""
        if all(each.kind == "literal" for each in grammar.any_of) and (
            sum(1 + len(each.text) for each in grammar.any_of) <= _FEW_LITERALS
        ):
            return False
        key = hashlib.sha256(msgspec.json.encode(grammar)).digest()
        for lane in (self._quick, self._slow):
            if key not in self._outcomes:
                async with lane.turns.setdefault(tenant, asyncio.Lock()), lane.places:
                    if key not in self._outcomes:  # another request may have brought the same grammar
                        await self._try(key, grammar, lane)
        self._outcomes.move_to_end(key)
        refusal, is_costly = self._outcomes[key]
        if refusal:
            raise RequestError(refusal, field=grammar.field)
        return is_costly

    async def _try(self, key: bytes, grammar: Grammar, lane: _Lane) -> None:
        try:
            reader, writer = await asyncio.open_unix_connection(await asyncio.shield(self.warm_up()))
            try:
                writer.write(msgspec.json.encode(Trial(grammar, lane.seconds)) + b"\n")
                answer = await reader.readline()
            finally:
                writer.transport.abort()  # which ends the trial's process
        except OSError as error:
            raise RequestError(f"the grammar could not be tried: {error.strerror}", code=ErrorCode.FAILED) from None
        if answer or lane is self._slow:
            refusal = json.loads(answer) if answer else unenforceable(grammar, TOO_COMPLEX).message
            self._outcomes[key] = _Outcome(refusal, lane is self._slow)
            if len(self._outcomes) > _REMEMBERED_GRAMMARS:
                self._outcomes.popitem(last=False)

    @property
    def _is_running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def _spawn(self) -> str:
        child = self._child = Child("tokenwire_backend.server.trial_process", self._settings, capture_stdout=True)
        assert child.process.stdout is not None
        return child.process.stdout.readline().decode().rstrip("\n")
