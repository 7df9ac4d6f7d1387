"""Runs the commands that call a server, and gives their tests a quick one: a real frontend over a fake backend."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend
from tokenwire.cli import main


@dataclass
class Ran:
    code: int
    out: str
    err: str


def command(*words, before="pass"):
    """`before` is Python for the new process to run first. No bytecode is written, as a limit could cut it short."""
    code = f"{before}; import sys, tokenwire.cli; sys.exit(tokenwire.cli.main())"
    return [sys.executable, "-B", "-c", code, *map(str, words)]


def run_process(*words, before="pass", **settings):
    done = subprocess.run(command(*words, before=before), capture_output=True, text=True, timeout=400, **settings)
    assert "Traceback" not in done.stderr, done.stderr
    return Ran(done.returncode, done.stdout, done.stderr)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def tokenwire(capsys):
    """Runs a command in this process, which saves starting one."""

    def run(*words):
        code = main([str(word) for word in words])
        return Ran(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def fake_fleet():
    with FakeBackend(adapters=["tuned"]) as backend, frontend(backend, "--disable-log-requests") as server:
        yield backend, server


@pytest.fixture
def backend(fake_fleet):
    """The backend behind `server`, as new."""
    backend, _ = fake_fleet
    backend.script, backend.frozen, backend.step_seconds, backend.max_waiting = None, False, 0.0, 4096
    backend.info.max_num_seqs = 256
    backend.submits.clear()
    return backend


@pytest.fixture
def server(fake_fleet, backend):
    return fake_fleet[1]
