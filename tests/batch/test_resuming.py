"""Kills, outages and full disks lose nothing, and an output that is not this run's is left alone."""

import os
import random
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.commands import command, read_lines, run_process, write_lines
from tests.support.fake_backend import FakeBackend, byte_files
from tests.support.processes import free_port, frontend, wait_until
from tokenwire.backend.v1 import engine_pb2 as link


class Job:
    def __init__(self, folder, tokenwire, address):
        self.folder, self.address, self._tokenwire = folder, address, tokenwire
        self.rows = [{"id": index, "prompt": f"row {index}"} for index in range(120)]
        self.rows[5], self.rows[50] = {"question": "?"}, {"prompt": "x" * 9000}
        self.input, self.output = write_lines(folder / "in.jsonl", self.rows), folder / "out.jsonl"

    def words(self, *flags):
        sampling = ["--seed", 1, "--max-tokens", 30, "--stop", "a", "b"]  # rows end at different times
        return ["batch", self.input, "--output", self.output, "--server", self.address, *sampling, *flags]

    def run(self, *flags):
        return self._tokenwire(*self.words(*flags))

    def unbroken(self):
        assert self.run("--output", self.folder / "whole.jsonl").code == 1
        return (self.folder / "whole.jsonl").read_bytes()

    def saved(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    @contextmanager
    def started(self, *flags):
        """Yields once the run has saved a few more rows."""
        before = self.saved()
        with subprocess.Popen(
            command(*self.words("--concurrency", 4, *flags)), stderr=subprocess.PIPE, text=True
        ) as run:
            try:
                wait_until(lambda: self.saved() > before + 5 or run.poll() is not None)
                yield run
            finally:
                run.kill()

    def refused(self, words, *flags):
        before = self.files()
        ran = self.run(*flags)
        assert (ran.code, self.files()) == (2, before)
        assert words in ran.err


@pytest.fixture
def job(tmp_path, tokenwire, server):
    return Job(tmp_path, tokenwire, server.address)


@pytest.mark.slow
def test_killed_runs_add_up_to_an_unbroken_one(job, backend):
    whole = job.unbroken()
    backend.step_seconds = 0.02
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        with job.started() as run:
            run.send_signal(number)
            assert number == signal.SIGKILL or "The same command resumes" in run.stderr.read()
    backend.step_seconds, saved = 0, {line["index"] for line in read_lines(job.output)}
    assert 15 < len(saved) < 120
    wait_until(lambda: not backend.sequences)
    backend.submits.clear()
    assert job.run().code == 1
    assert job.output.read_bytes() == whole
    assert len(backend.submits) == len(set(range(120)) - saved - {5, 50})


@pytest.mark.parametrize("openai", [False, True])
def test_resuming_from_any_byte(job, openai):
    rows = job.rows[3:9]
    if openai:
        rows = [{"custom_id": "é", "url": "/v1/completions", "body": row} for row in ({"prompt": "é"}, {}) * 3]
    write_lines(job.input, rows)
    whole = job.unbroken()
    shutil.copy(job.folder / "whole.jsonl.resume", job.folder / "out.jsonl.resume")
    chance = random.Random(0)
    written = b"".join(chance.sample(whole.splitlines(keepends=True), 6))
    first = written.index(b"\n")
    for cut in (0, 1, 5, first, first + 1, first + 2, len(written) - 1, len(written), *chance.sample(range(500), 4)):
        job.output.write_bytes(written[:cut] + bytes(cut % 2 * 50))  # a power cut can leave zeros
        (job.folder / ".out.jsonl.tokenwire-tmp").write_bytes(whole[:cut])  # and a kill, half a sorted copy
        assert job.run().code == 1
        assert job.output.read_bytes() == whole


def test_a_finished_run_is_not_repeated(job, backend):
    job.run()
    before = job.files()
    backend.submits.clear()
    assert (job.run("--concurrency", 3, "--priority", 1).code, job.files(), backend.submits) == (1, before, [])


def test_retry_failed_replaces_error_lines(job, backend):
    nan = link.Error(code=link.ERROR_CODE_FAILED, message="NaN")
    backend.script = lambda submit: nan if bytes(list(submit.prompt_token_ids)) == b"row 7" else None
    job.run()
    backend.script = None
    assert "3 failed" in job.run().err
    assert "2 failed" in job.run("--retry-failed").err
    assert job.output.read_bytes() == job.unbroken()


def test_changes_are_refused(job):
    job.run()
    job.output.write_bytes(job.output.read_bytes()[:2000])
    job.refused("--seed was 1 and is now 2", "--seed", 2)
    job.refused("--temperature was unset and is now 0", "--temperature", 0)
    job.refused("--last-turn", "--last-turn", "continue")
    job.refused("--request-model", "--request-model", "tuned")
    with FakeBackend(digest="other") as other, frontend(other) as server:
        job.refused("another model", "--server", server.address)
    write_lines(job.input, [*job.rows[:-1], {"id": 119, "prompt": "edited"}])
    job.refused("another input")


def test_another_template_is_refused(job, backend):
    write_lines(job.input, [{"messages": [{"role": "user", "content": "Hi"}]}])
    job.run()
    with frontend(backend, "--chat-template", "Q: " + byte_files().chat_templates["default"]) as server:
        job.refused("another chat template", "--server", server.address)


def test_an_output_that_is_something_else_is_refused(job):
    job.output.write_text("my notes\n")
    job.refused("no out.jsonl.resume")
    job.output.unlink()
    job.run()
    first = job.output.read_bytes().splitlines(keepends=True)[0]
    for content in (b"my notes", b"my notes\n", first * 2, first.replace(b'"id": 0', b'"id": "other"')):
        job.output.write_bytes(content)
        job.refused("is not one that this run wrote")
    state = job.folder / "out.jsonl.resume"
    state.write_text(state.read_text().replace('"version": 1', '"version": 2'))
    job.refused("later release")
    state.write_text("my CV")
    job.output.unlink()
    job.refused("in the way")


def test_outputs_that_cannot_work(job, tokenwire):
    (job.folder / "link.jsonl").symlink_to(job.input)
    os.link(job.input, job.folder / "twin.jsonl")
    for name in ("in.jsonl", "link.jsonl", "twin.jsonl"):
        job.refused("is the input", "--output", job.folder / name)
    job.refused("regular file", "--output", job.folder)
    job.refused("regular file", "--output", os.devnull)
    job.refused("there is no folder", "--output", job.folder / "missing" / "out.jsonl")
    job.input = job.folder
    job.refused("in the input folder")


def test_deleting_the_output_starts_again(job):
    job.run()
    job.output.unlink()
    assert job.run("--seed", 2).code == 1
    assert job.saved() == 120


@pytest.mark.slow
def test_two_runs_cannot_share_an_output(job, backend):
    whole = job.unbroken()
    backend.step_seconds = 0.02
    with job.started() as first:
        backend.frozen = True
        second = job.run()
        backend.frozen, backend.step_seconds = False, 0
        assert (second.code, first.wait()) == (2, 1)
    assert "another run is writing" in second.err
    assert job.output.read_bytes() == whole


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_resumable(job):
    whole = job.unbroken()

    def run_within(size):
        limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
        ran = run_process(*job.words(), before=limit)
        assert ran.code == 2
        assert "free some space" in ran.err

    run_within(100)  # not even the state fits
    assert job.files().keys() == {"in.jsonl", "whole.jsonl", "whole.jsonl.resume"}
    run_within(5000)
    assert 0 < len(read_lines(job.output)) < 120
    job.run()
    assert job.output.read_bytes() == whole
    unsorted = b"".join(reversed(whole.splitlines(keepends=True)))
    job.output.write_bytes(unsorted)
    run_within(5000)  # no room for the sorted copy
    assert job.output.read_bytes() == unsorted
    assert ".out.jsonl.tokenwire-tmp" not in job.files()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda output: output.unlink(), "deleted during the run"),
        (lambda output: output.rename(output.with_name("moved")), "moved"),
        (lambda output: output.write_text(""), "changed by another program"),
    ],
)
def test_an_output_that_is_lost_during_the_run_stops_it_and_is_not_called_saved(job, backend, harm, words):
    def script(submit):
        if list(submit.prompt_token_ids) == list(b"row 9"):
            harm(job.output)

    backend.script = script
    ran = job.run("--concurrency", 1)
    assert ran.code == 2 and words in ran.err and "are saved" not in ran.err
    assert len(backend.submits) < 12
    backend.script = None
    assert job.run().code == 1 and job.saved() == len(job.rows)


def test_an_input_that_changes_during_the_run_stops_it(job, backend):
    rows = [{"prompt": f"row {index}", "note": "x" * 20_000} for index in range(100)]
    write_lines(job.input, rows)
    backend.step_seconds = 0.02
    with job.started() as run:
        backend.frozen = True
        with job.input.open("r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(b"edited")
        backend.frozen, backend.step_seconds = False, 0
        assert "changed during the run" in run.stderr.read()
    assert job.saved() < 100


def test_overload_is_waited_out(job, backend):
    whole = job.unbroken()
    backend.info.max_num_seqs, backend.max_waiting, backend.step_seconds = 6, 2, 0.002
    assert job.run().code == 1
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize("code", [link.ERROR_CODE_OVERLOADED, link.ERROR_CODE_FAILED])
@pytest.mark.slow
def test_a_server_that_refuses_everything_makes_no_error_lines(job, backend, code):
    whole = job.unbroken()
    backend.script = lambda _: link.Error(code=code, message="broken")
    ran = job.run("--max-wait", 0.5)
    assert ran.code == 2
    assert "gave up" in ran.err
    assert {line["index"] for line in read_lines(job.output)} <= {5, 50}
    backend.script = None
    job.run()
    assert job.output.read_bytes() == whole


@pytest.mark.slow
def test_restarts_of_either_server_are_waited_out(job):
    whole = job.unbroken()
    with FakeBackend(step_seconds=0.02) as first, frontend(first, "--failover-timeout", 0) as server:
        job.address = server.address
        with job.started() as run:
            first.stop()
            assert any("Waiting for the server" in line for line in run.stderr)
            with FakeBackend(port=first.port, step_seconds=0.02) as second:
                wait_until(lambda: len(second.submits) > 8)
                server.kill()
                second.step_seconds = 0
                with frontend(second, "--grpc-port", server.grpc_port):
                    assert run.wait() == 1
    assert job.output.read_bytes() == whole


@pytest.mark.slow
def test_a_run_may_start_before_its_backend(job):
    port = free_port()
    with (
        frontend("--backend", f"127.0.0.1:{port}", "--failover-timeout", 0, ready=False) as server,
        subprocess.Popen(command(*job.words("--server", server.address)), stderr=subprocess.PIPE, text=True) as run,
    ):
        waiting = run.stderr.readline()
        with FakeBackend(port=port):
            assert run.wait() == 1
    assert "for up to 900 s" in waiting
    assert job.saved() == 120


@pytest.mark.parametrize(
    ("change", "words"),
    [({"digest": "new"}, "now has another model"), ({"max_model_len": 16}, "a shorter context")],
)
@pytest.mark.slow
def test_a_server_that_comes_back_changed_stops_the_run(job, change, words):
    whole = job.unbroken()
    with FakeBackend(step_seconds=0.02) as old, frontend(old) as server, job.started("--server", server.address) as run:
        old.stop()
        with FakeBackend(script=(lambda _: b"NEW") if "digest" in change else None, port=old.port, **change):
            assert words in run.stderr.read()
            assert run.wait() == 2
    job.run()
    assert job.output.read_bytes() == whole
