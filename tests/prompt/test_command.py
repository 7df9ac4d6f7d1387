"""`tokenwire template`, and reading checkpoints that have no weights."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
import torch  # noqa: F401  # With torch loaded, tokenizers are read in this process, and not by a child for each test.

from tests.support import SMOL
from tests.support.text import TEMPLATES, WEATHER, assistant, prepare, small, system, template_text, user, write_folder
from tokenwire._common.checkpoint import locate, read_model_files
from tokenwire.cli import main
from tokenwire.errors import SetupError

TURNS = [system("Be brief."), user("Hi"), assistant("Hello")]


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model")


@pytest.fixture
def run(capfd):
    def run(*words):
        code = main(["template", *map(str, words)])
        out, err = capfd.readouterr()
        return code, out + err

    return run


def test_show(run, folder):
    text = template_text("tagged")
    code, out = run("show", folder)
    assert code == 0 and text in out and hashlib.sha256(text.encode()).hexdigest() in out
    shown = json.loads(run("show", "--model", folder, "--json")[1])
    assert (shown["source"], shown["template"]) == ("tokenizer_config.json", text)
    assert {"tool-call parser": "hermes", "tools": "yes", "variables": "thinking"}.items() <= shown["abilities"].items()
    assert run("show", folder, "--raw") == (0, text)


def test_render_gives_the_servers_ids_and_makes_the_invisible_visible(run, folder, tmp_path):
    code, out = run("render", folder, "--message", "a <|close|>\t\u200b·")
    assert code == 0 and "⟦<|open|>⟧user↵\na·<|close|>→\\u200b\\xb7⟦<|close|>⟧↵\n" in out

    expected = prepare(small(), *TURNS[:2], tools=[WEATHER])
    body = json.dumps({"model": "any", "messages": TURNS[:2], "tools": [WEATHER]}, indent=1)
    (tmp_path / "chat.json").write_bytes(body.replace("\n", "\r\n").encode("utf-8-sig"))
    for given in (
        ["--messages", tmp_path / "chat.json"],
        ["--messages", json.dumps(TURNS[:2]), "--tools", json.dumps([WEATHER])],
    ):
        assert json.loads(run("render", folder, *given, "--json")[1])["token_ids"] == expected.token_ids
        assert run("render", folder, *given, "--raw") == (0, expected.prompt)

    (tmp_path / "rows.jsonl").write_text(
        "\n\n".join(json.dumps({"messages": [user(word), assistant("c") | {"weight": 0}]}) for word in "ab")
    )
    assert len(run("render", folder, "--messages", tmp_path / "rows.jsonl", "--json")[1].splitlines()) == 2
    assert run("render", folder, "--messages", json.dumps(TURNS), "--continue-final-message", "--raw")[1].endswith(
        "Hello"
    )


def test_render_tells_what_it_adapted(run, folder):
    messages = '[{"role": "user", "content": "a", "name": "ann", "timestamp": 1}]'
    code, out = run("render", folder, "--messages", messages)
    assert code == 0 and "messages[0].timestamp was left out" in out and "messages[0].name was left out" in out


def test_check(run, folder, tmp_path):
    assert run("check", folder)[0] == 0
    lacking = template_text("strict").replace("if add_generation_prompt", "if false")
    code, out = run("check", folder, "--chat-template", lacking)
    assert code == 1 and "ignores add_generation_prompt" in out
    assert run("check", folder, "--chat-template", lacking, "--allow", "generation-prompt")[0] == 0
    code, out = run("check", write_folder(tmp_path / "other", eos_token="<s>"))
    assert code == 1 and "'<|close|>'" in out and "not a stop token" in out


def test_a_base_model(run, tmp_path):
    base = write_folder(tmp_path / "base", template=None)
    for action, code in [("check", 1), ("show", 2), ("render", 2)]:
        outcome = run(action, base)
        assert outcome[0] == code and "--chat-template" in outcome[1]
    assert run("render", base, "--chat-template", TEMPLATES / "strict.jinja")[0] == 0


def test_diff_with_a_template_and_with_a_checkpoint(run, folder, tmp_path):
    assert run("diff", folder, "--against-template", TEMPLATES / "tagged.jinja")[0] == 0
    code, out = run(
        "diff", folder, "--against-template", template_text("tagged").replace(r"'<|close|>\n'", "'<|close|>'")
    )
    assert code == 1 and "⟦<|close|>⟧▶↵" in out and "▶⟦<|open|>⟧" in out
    assert run("diff", folder, "--against-model", write_folder(tmp_path / "same"))[0] == 0
    assert run("diff", folder, "--against-model", write_folder(tmp_path / "other", "sentencepiece"))[0] == 1
    code, out = run(
        "diff",
        folder,
        "--against-template",
        TEMPLATES / "strict.jinja",
        "--message",
        "a",
        "--tools",
        json.dumps([WEATHER]),
    )
    assert code == 1 and "only other refuses it" in out


def test_diff_with_a_training_text(run, folder, tmp_path):
    def diff(text):
        (tmp_path / "text").write_bytes(text.encode())
        return run("diff", folder, "--against-text", tmp_path / "text", "--messages", json.dumps(TURNS))

    text = prepare(small(), *TURNS, add_generation_prompt=False).prompt
    assert diff(text)[0] == 0
    for changed, words in [("<s>" + text, "at token 1"), (text[:-1], "the end"), (text.replace("\n", "\r\n"), "CRLF")]:
        code, out = diff(changed)
        assert code == 1 and words in out


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["render", "--messages", "missing.json"], 2, "No such file"),
        (["render", "--messages", "[{"], 2, "line 1"),
        (["render", "--messages", '[{"from": "human", "value": "Hi"}]'], 2, "role"),
        (
            [
                "render",
                "--messages",
                '[{"role": "user", "content": "a"}]',
                "--chat-template-kwargs",
                '{"documents": [{}]}',
            ],
            1,
            "would drop",
        ),
        (["render", "--chat-template", "missing.jinja"], 2, "No such file"),
        (["diff", "--against-template", "missing"], 2, "--against-template"),
        (["diff", "--against-text", __file__], 2, "--messages"),
    ],
)
def test_bad_input_gets_one_line(run, folder, words, code, message):
    outcome = run(words[0], folder, *words[1:])
    assert outcome[0] == code and message in outcome[1] and outcome[1].count("\n") == 1


def test_template_files_beat_the_config_and_eos_ids_are_the_union(folder):
    (folder / "chat_template.jinja").write_text(template_text("strict"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(template_text("tagged"))
    (folder / "config.json").write_text('{"model_type": "never_heard_of", "eos_token_id": 7}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [9, -1, 99999]}')
    files = read_model_files(folder)
    assert files.chat_templates == {"default": template_text("strict"), "tool_use": template_text("tagged")}
    assert (files.chat_template_source, files.eos_token_ids) == (
        "chat_template.jinja",
        [7, 9, *small().info.eos_token_ids],
    )


def test_broken_checkpoints_are_named(folder, tmp_path):
    for model, words in [("", "no model"), ("./nowhere", "no folder"), (folder / "tokenizer.json", "is a file")]:
        with pytest.raises(SetupError, match=words):
            locate(str(model))
    with pytest.raises(SetupError, match="has no tokenizer"):
        read_model_files(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).write_text("version https://git-lfs.github.com/spec/v1")
        with pytest.raises(SetupError, match=name) as caught:
            read_model_files(folder)
        assert "\n" not in str(caught.value)


@pytest.mark.slow
def test_a_cached_hub_model_is_read_offline_and_quietly_and_the_same_without_torch(smol_folder):
    script = (
        "import sys; from tokenwire._common.checkpoint import *\n"
        f"sys.stdout.buffer.write(read_model_files(locate({SMOL!r}, weights=True)).to_bytes())\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "try: locate('nobody/nothing')\n"
        "except SetupError as error: print(error, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True)
    assert done.stderr.decode() == "nobody/nothing is not a folder and is not fully cached: unset HF_HUB_OFFLINE\n"
    assert done.stdout == read_model_files(smol_folder).to_bytes()
