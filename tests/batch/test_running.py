"""Whole runs against a real frontend and a fake backend."""

import dataclasses
import hashlib
import json
import os
import pty
import subprocess
import termios

import httpx
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.commands import command, read_lines, run_process, write_lines
from tests.support.fake_backend import FakeBackend, byte_files, letters
from tests.support.processes import free_port, frontend
from tokenwire.backend.v1 import engine_pb2 as link

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def batch(tokenwire, server, tmp_path):
    def run(rows, *flags):
        source, output = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        ran = tokenwire("batch", source, "--output", output, "--server", server.address, "--max-tokens", 4, *flags)
        return ran, read_lines(output) if output.exists() else None

    return run


def test_lines_are_as_documented_and_seeds_follow_the_index(batch):
    ran, lines = batch([{"id": "a", "prompt": "Hi", "completion": "Ho", "topic": "x"}, {"prompt": "Hi"}], "--seed", 7)
    seeds = [int(hashlib.sha256(text).hexdigest()[:16], 16) >> 11 for text in (b"7:0", b"7:1")]
    outputs = [
        [{"text": bytes(letters(b"Hi", seed, 4)).decode(), "finish_reason": "length", "seed": seed}] for seed in seeds
    ]
    usage = {"prompt_tokens": 2, "completion_tokens": 4, "total_tokens": 6}
    assert lines == [
        {"index": 0, "id": "a", "outputs": outputs[0], "reference": "Ho", "usage": usage},
        {"index": 1, "id": None, "outputs": outputs[1], "usage": usage},
    ]
    assert ran.code == 0
    assert "Keys that are not used: topic" in ran.err


def test_flags_reach_every_row(batch, backend):
    flags = ["--n", 2, "--temperature", 0.5, "--request-model", "tuned", "--priority", 3, "--logit-bias", '{"5": 1}']
    _, [line] = batch([{"prompt": "Hi"}], *flags, "--logprobs", 1, "--return-token-ids", "--stop-token-ids", 9)
    assert line["prompt_token_ids"] == [72, 105]
    assert [len(output["logprobs"]) for output in line["outputs"]] == [4, 4]
    assert [bytes(output["token_ids"]).decode() for output in line["outputs"]] == [o["text"] for o in line["outputs"]]
    submit, sampling = backend.submits[0], backend.submits[0].sampling
    assert (submit.adapter, submit.priority, sampling.temperature) == ("tuned", 3, 0.5)
    assert (dict(sampling.logit_bias), list(sampling.stop_token_ids)) == ({5: 1}, [9])


def test_bad_rows_get_error_lines_and_one_summary(batch, backend):
    nan = link.Error(code=link.ERROR_CODE_FAILED, message="the logits are NaN")
    backend.script = lambda submit: nan if list(submit.prompt_token_ids) == list(b"row 429") else b"ok"
    rows = [{"prompt": f"row {index}"} for index in range(500)]
    rows[3] = rows[4] = rows[5] = rows[6] = {"question": "?"}
    rows[100] = {"id": "long", "prompt": "x" * 9000}
    ran, lines = batch(rows)
    assert ran.code == 1
    assert [line["index"] for line in lines] == list(range(500))
    errors = {line["index"]: line["error"]["code"] for line in lines if "outputs" not in line}
    assert errors == {**dict.fromkeys(range(3, 7), "invalid_row"), 100: "invalid_request", 429: "generation_failed"}
    assert lines[100]["id"] == "long"
    assert "rows 3 (line 4), 4 (line 5), 5 (line 6), ..." in ran.err
    assert "494 answered, 6 failed" in ran.err
    assert len(ran.err.splitlines()) < 20


def test_a_failure_that_does_not_repeat_is_not_saved(batch, backend):
    failures = [link.Error(code=link.ERROR_CODE_FAILED, message="a glitch")]
    backend.script = lambda _: failures.pop() if failures else b"ok"
    assert batch([{"prompt": "Hi"}])[0].code == 0


def test_an_output_that_fails_its_schema_gets_an_error_line(batch, backend):
    backend.script = lambda submit: list(bytes(submit.prompt_token_ids))
    body = {"guided_json": {"uniqueItems": True}, "max_tokens": 9}
    rows = [{"custom_id": text, "url": "/v1/completions", "body": body | {"prompt": text}} for text in ("[1]", "[1,1]")]
    _, (good, bad) = batch([row | {"method": "POST"} for row in rows], "--max-wait", 0)
    assert good["response"]["body"]["choices"][0]["text"] == "[1]"
    assert "non-unique elements" in json.dumps(bad) and "choices" not in json.dumps(bad)


def test_a_failing_row_of_an_embedding_model_gets_an_error_line(batch, backend):
    def script(submit):
        if not submit.embed:
            return link.Error(code=link.ERROR_CODE_INVALID, message="this checkpoint can embed, but not generate")
        return link.Error(code=link.ERROR_CODE_FAILED) if list(submit.prompt_token_ids) == list(b"bad") else None

    backend.script = script
    rows = [{"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}} for text in ("good", "bad")]
    ran, lines = batch(rows, "--max-wait", 0)
    assert (ran.code, [line["response"]["status_code"] for line in lines]) == (1, [200, 500])


def test_odd_text_stays_one_valid_line(batch, tmp_path):
    _, [line] = batch([{"id": [float("nan"), "\ud83d"], "prompt": "Hi", "completion": "a\u2028b\x85\x1b\n"}])
    assert (line["id"], line["reference"]) == ([None, "\ud83d"], "a\u2028b\x85\x1b\n")


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ([], [], "0 rows"),
        ([{"question": "?"}], [], "no usable row"),
        ([{"prompt": "x" * 9000}] * 2, [], "8192"),
        ([{"prompt": "Hi"}], ["--top-p", 2], "--top-p must be at most 1"),
        ([{"prompt": "Hi"}], ["--request-model", "other"], "not served"),
        ([{"prompt": "Hi"}], ["--logit-bias", "{"], "--logit-bias"),
        ([{"prompt": "Hi"}], ["--dtype", "float32"], "--dtype cannot change a running server"),
        ([{"prompt": "Hi"}], ["--model", "m"], "not both"),
        ([{"prompt": "Hi"}], ["--chat-template-kwargs", "{}"], "has none"),
        ([{"messages": [*HI, {"role": "assistant", "content": "Ho"}]}], ["--last-turn", "fail"], "no usable row"),
    ],
)
def test_a_bad_call_is_exit_2_and_leaves_no_file(batch, backend, tmp_path, rows, flags, words):
    ran, _ = batch(rows, *flags)
    assert (ran.code, backend.submits, os.listdir(tmp_path)) == (2, [], ["in.jsonl"])
    assert words in ran.err


def test_no_server_is_a_clear_error(batch):
    ran, lines = batch([{"prompt": "Hi"}], "--server", f"127.0.0.1:{free_port()}", "--max-wait", 0)
    assert (ran.code, lines) == (2, None)
    assert "no answer from" in ran.err


def test_a_dry_run_checks_every_row_and_shows_a_prompt(batch, backend):
    ran, lines = batch([{"messages": [{"role": "user", "content": "Hi\x1b"}]}, {"prompt": "x" * 9000}], "--dry-run")
    assert (ran.code, lines, backend.submits) == (1, None, [])
    assert "row 1 (line 2)" in ran.out
    assert "<|im_start|>user\nHi\\x1b<|im_end|>\n<|im_start|>assistant\n" in ran.out


def test_conversations_for_a_server_without_a_template(batch):
    files = dataclasses.replace(byte_files(), chat_templates={})
    with FakeBackend(files) as backend, frontend(backend) as base:
        ran, lines = batch([{"prompt": "Hi"}, {"messages": HI}], "--server", base.address)
        assert (ran.code, lines) == (2, None)
        assert "--chat-template" in ran.err
        assert batch([{"prompt": "Hi"}], "--server", base.address)[0].code == 0


def test_openai_batch_in_and_out(batch, server):
    calls = [
        ("/v1/chat/completions", {"model": "fake", "messages": HI, "seed": 1, "max_completion_tokens": 6}),
        ("/v1/completions", {"prompt": ["a", "b"], "seed": 2, "max_tokens": 3}),
        ("/v1/embeddings", {"input": ["a", "b"]}),
        ("/v1/chat/completions", {"messages": HI, "max_completion_tokens": 8190}),
        ("/v1/chat/completions", {"model": "gpt-4o", "messages": HI}),
        ("/v1/completions", {"prompt": "a", "temperature": "hot"}),
        ("/v1/images/generations", {}),
    ]
    rows = [{"custom_id": f"c{at}", "method": "POST", "url": url, "body": body} for at, (url, body) in enumerate(calls)]
    ran, lines = batch([*rows, {"prompt": "Hi"}], "--seed", 5)
    assert ran.code == 1
    assert [line["custom_id"] for line in lines] == [*(row["custom_id"] for row in rows), None]
    assert all(list(line) == ["id", "custom_id", "response", "error"] for line in lines)
    for line, (url, body), kind in zip(
        lines, calls, (ChatCompletion, Completion, CreateEmbeddingResponse), strict=False
    ):
        kind.model_validate(line["response"]["body"])
        served = httpx.post(server.url + url, json=body, trust_env=False).json()
        key = "data" if "data" in served else "choices"
        assert (line["response"]["status_code"], line["response"]["body"][key]) == (200, served[key])
    for line, (url, body) in zip(lines[3:6], calls[3:6], strict=True):
        served = httpx.post(server.url + url, json=body, trust_env=False)
        assert (line["response"]["status_code"], line["response"]["body"]) == (served.status_code, served.json())
    assert [line["error"] and line["error"]["code"] for line in lines] == [None] * 6 + ["invalid_row"] * 2


def test_what_the_server_adapts_is_told_once_for_each_kind(batch):
    body = {"messages": HI, "from_a_proxy": 1}
    ran, lines = batch([{"custom_id": name, "url": "/v1/chat/completions", "body": body} for name in "ab"])
    assert (ran.code, len(lines), ran.err.count("from_a_proxy was left out")) == (0, 2, 1)


def test_a_batch_line_may_name_the_responses_api(batch, server):
    body = {"instructions": "Be brief.", "input": "Hi", "seed": 1, "max_output_tokens": 6}
    bodies = (body, body, body | {"max_output_tokens": 8190}, body | {"previous_response_id": "a"})
    _, lines = batch([{"custom_id": str(at), "url": "/v1/responses", "body": each} for at, each in enumerate(bodies)])
    first, second, *refused = (line["response"]["body"] for line in lines)
    served = httpx.post(server.url + "/v1/responses", json=body, trust_env=False).json()
    assert Response.model_validate(first).output_text == Response.model_validate(served).output_text
    assert json.dumps(second) == json.dumps(first).replace("resp_0", "resp_1").replace("msg_0", "msg_1")
    assert [each["error"]["param"] for each in refused] == ["max_output_tokens", "previous_response_id"]


def test_request_model_replaces_the_model_of_a_body(batch):
    rows = [{"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "gpt-4o", "messages": HI}}]
    assert "--request-model" in batch(rows)[0].err
    _, [line] = batch(rows, "--request-model", "tuned", "--logprobs", 2)
    body = line["response"]["body"]
    assert (body["model"], body["usage"]["completion_tokens"]) == ("tuned", 4)
    assert len(body["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 2


def test_a_pipe_is_input_too(server, tmp_path):
    flags = ["--output", tmp_path / "out.jsonl", "--server", server.address, "--max-tokens", 1]
    assert run_process("batch", "-", *flags, input=json.dumps([{"prompt": "Hi"}] * 3)).code == 0
    assert len(read_lines(tmp_path / "out.jsonl")) == 3


def test_a_terminal_that_lacks_a_character_gets_its_code(server, tmp_path):
    source, env = write_lines(tmp_path / "in.jsonl", [{"prompt": "é"}]), {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert "\\xe9" in run_process("batch", source, "--dry-run", "--server", server.address, env=env).out


def test_a_bar_on_a_terminal_and_plain_lines_elsewhere(server, backend, tmp_path, batch, monkeypatch):
    backend.step_seconds = 0.1
    monkeypatch.setattr("tokenwire.batch.progress._LINE_SECONDS", 0)
    plain = batch([{"prompt": "Hi"}] * 3, "--concurrency", 1)[0].err
    assert "/3 rows, " in plain
    assert "\r" not in plain

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    flags = ["--output", tmp_path / "bar.jsonl", "--server", server.address, "--max-tokens", 4, "--concurrency", 1]
    subprocess.run(command("batch", tmp_path / "in.jsonl", *flags), stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError):  # how a terminal says that it has no more
        while piece := os.read(screen, 4096):
            shown += piece
    for words in (b"%|", b"/3 rows", b"tokens/s", b" left"):
        assert words in shown
