"""Grammars on trial in a real second process. No engine is needed."""

import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support.fake_backend import EOS, byte_files
from tests.support.processes import wait_until
from tokenwire.errors import RequestError
from tokenwire_backend.engine.request import Constraint, Grammar
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.server import grammar_trials
from tokenwire_backend.server.grammar_trials import GrammarTrials

TENANT = ("key", "user")
CHAIN = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1} | r{n + 1} | "b"\n' for n in range(20_000)) + 'r20000: "c"'


def grammar(kind, text):
    return Grammar((Constraint(kind, text if isinstance(text, str) else json.dumps(text)),))


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.setattr(grammar_trials, "_SLOW_SECONDS", 600)
    trials = GrammarTrials(GrammarCompiler(byte_files().tokenizer_json, 258, [EOS]))
    yield trials
    trials._child.stop()


def running(trials):
    children = psutil.Process(trials._child.process.pid).children()
    return [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


async def test_a_costly_grammar_delays_no_other_and_stops_on_cancel(trials):
    costly = asyncio.create_task(trials.judge(grammar("grammar", CHAIN), TENANT))
    while not trials._slow.places.locked():
        assert not costly.done()
        await asyncio.sleep(0.01)
    assert await trials.judge(grammar("regex", "[a-z]+"), TENANT) is False
    await asyncio.to_thread(wait_until, lambda: running(trials))
    assert not costly.done()
    costly.cancel()
    await asyncio.to_thread(wait_until, lambda: not running(trials))


async def test_what_will_not_work_is_refused_and_each_grammar_is_tried_once(trials, monkeypatch):
    tried, real = [], trials._try
    monkeypatch.setattr(trials, "_try", lambda key, *rest: tried.append(key) or real(key, *rest))
    await asyncio.gather(*(trials.judge(grammar("regex", "a+"), TENANT) for _ in range(8)))
    assert len(tried) == 1

    wide = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(600)}}
    await trials.judge(grammar("json_schema", wide), TENANT)
    with pytest.raises(RequestError, match=r"structured_outputs cannot be enforced: .*unknown name") as caught:
        await trials.judge(grammar("grammar", 'start: "quoted" missing'), TENANT)
    assert "quoted" not in caught.value.message

    trials._slow.seconds = 0.3
    for hopeless in (grammar("grammar", CHAIN), grammar("json_schema", {"type": "integer", "multipleOf": 123456789})):
        with pytest.raises(RequestError, match="too complex"):
            await trials.judge(hopeless, TENANT)

    trials._child.stop()
    assert await trials.judge(grammar("regex", "b+"), TENANT) is False


# The pauses let the folder go before the main thread goes on, as a busy machine may.
SLOW_TO_LEAVE = """
import os, time
from tokenwire_backend.server import trial_process
watch, leave = trial_process.on_parent_exit, os._exit
trial_process.on_parent_exit = lambda callback: (watch(callback), time.sleep(0.1))
os._exit = lambda code: (time.sleep(0.5), leave(code))
trial_process.main()
"""


def test_a_parent_that_dies_during_start_up_leaves_no_traceback_and_no_folder(tmp_path):
    settings = json.dumps({"tokenizer_json": byte_files().tokenizer_json, "eos_token_ids": [EOS]})
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as unread:
        pipes = {"input": settings, "stdout": unread, "stderr": subprocess.PIPE, "text": True}
        ended = subprocess.run([sys.executable, "-c", SLOW_TO_LEAVE], env=os.environ | {"TMPDIR": tmp_path}, **pipes)
    assert (ended.returncode, ended.stderr, list(tmp_path.iterdir())) == (0, "", [])
