import io
import os
import pty
import signal
import subprocess

from tests.support.commands import command
from tests.support.processes import free_port, frontend, wait_until


def prompts(backend):
    return [bytes(token for token in submit.prompt_token_ids if token < 256).decode() for submit in backend.submits]


def test_a_message_gets_one_reply_on_stdout(tokenwire, server, backend):
    backend.script = lambda _: "Hello 🌶".encode()
    ran = tokenwire("chat", "Hi", "there", "--server", server.address, "--system", "Be brief", "--seed", 4)
    assert (ran.code, ran.out, ran.err) == (0, "Hello 🌶\n", "")
    assert prompts(backend) == ["system\nBe brief\nuser\nHi there\nassistant\n"]
    assert backend.submits[0].sampling.seed == 4


def test_history_is_kept_and_cleared_and_skips_a_failed_turn(tokenwire, server, backend, monkeypatch):
    backend.script = lambda _: b"ok"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"one\n\n{'x' * 9000}\ntwo\n/clear\nthree\n"))
    ran = tokenwire("chat", "--server", server.address)
    assert (ran.code, ran.out) == (1, "ok\nok\nok\n")
    assert "8192" in ran.err
    assert prompts(backend)[1:] == ["user\none\nassistant\nok\nuser\ntwo\nassistant\n", "user\nthree\nassistant\n"]


def test_the_model_cannot_drive_the_terminal(tokenwire, server, backend):
    backend.script = lambda _: "\x1b[2J\x1b]0;t\x07\x9b1m\r\b\tok\n".encode()
    assert tokenwire("chat", "Hi", "--server", server.address).out == "\\x1b[2J\\x1b]0;t\\x07\\x9b1m\\r\\x08\tok\n\n"


def test_reasoning_goes_to_stderr(tokenwire, backend):
    backend.script = lambda _: b"<think>hm\x1b</think>Yes"
    with frontend(backend, "--reasoning-parser", "qwen3") as server:
        ran = tokenwire("chat", "Hi", "--server", server.address)
    assert (ran.out, ran.err) == ("Yes\n", "hm\\x1b\n")


def test_no_server_is_a_clear_message(tokenwire):
    ran = tokenwire("chat", "Hi", "--server", f"127.0.0.1:{free_port()}")
    assert ran.code == 2
    assert "tokenwire serve" in ran.err


def test_ctrl_c_stops_a_reply_and_not_the_chat(server, backend):
    backend.step_seconds = 0.05
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        # A test run in the background inherits an ignored SIGINT.
        command("chat", "--server", server.address, before="import signal as s; s.signal(2, s.default_int_handler)"),
        stdin=terminal,
        stdout=subprocess.PIPE,
        text=True,
    ) as chat:
        try:
            os.write(keyboard, b"endless\n")
            assert len(chat.stdout.read(5)) == 5
            chat.send_signal(signal.SIGINT)
            wait_until(lambda: not backend.sequences)
            backend.script = lambda _: b"DONE"
            os.write(keyboard, b"next\n/exit\n")
            assert "DONE" in chat.stdout.read()
            assert chat.wait() == 0
        finally:
            chat.kill()
    assert prompts(backend)[-1] == "user\nnext\nassistant\n"
