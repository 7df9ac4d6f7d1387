"""`--model` from end to end, with real weights."""

import json
import shutil

import psutil
import pytest

from tests.support import shared_data
from tests.support.commands import read_lines, write_lines
from tests.support.processes import serve
from tokenwire.client import Client

pytestmark = pytest.mark.slow

CONVERSATIONS = [
    [("user", "Who are you?"), ("assistant", "Nobody.")],
    [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Repeat: 你好 🌶"), ("assistant", "No")],
]
MESSAGES = [[{"role": role, "content": content} for role, content in turns] for turns in CONVERSATIONS]


@pytest.fixture
def chats(tmp_path):
    return write_lines(tmp_path / "chats.jsonl", [{"messages": messages} for messages in MESSAGES])


@pytest.fixture(scope="module")
def smol(smol_folder):
    with serve(smol_folder, "--threads", 1) as server:
        yield server


def test_252_conversations_that_end_on_the_assistant_give_252_answers(tokenwire, smol, tmp_path):
    folder, output = shared_data("datasets/lmflow_conversation"), tmp_path / "out.jsonl"
    ran = tokenwire("batch", folder, "--output", output, "--server", smol.address, "--max-tokens", 2, "--seed", 0)
    assert ran.code == 0, ran.err
    lines, instances = read_lines(output), json.loads((folder / "test.json").read_text())["instances"]
    assert len(lines) == 252
    for line, instance in zip(lines, instances, strict=True):
        assert (line["id"], line["reference"]) == (instance["conversation_id"], instance["messages"][-1]["content"])
        assert line["outputs"][0]["text"]


@pytest.mark.parametrize("last_turn", ["regenerate", "continue"])
def test_prompts_equal_those_of_grpc_and_transformers(tokenwire, smol, smol_folder, chats, tmp_path, last_turn):
    from transformers import AutoTokenizer

    tokenizer, output = AutoTokenizer.from_pretrained(smol_folder), tmp_path / "out.jsonl"
    flags = ["--last-turn", last_turn, "--return-token-ids", "--max-tokens", 5, "--seed", 1]
    assert tokenwire("batch", chats, "--output", output, "--server", smol.address, *flags).code == 0
    with Client(smol.address) as client:
        for line, messages in zip(read_lines(output), MESSAGES, strict=True):
            how = {"continue_final_message": True} if last_turn == "continue" else {"add_generation_prompt": True}
            messages = messages if last_turn == "continue" else messages[:-1]
            reply = client.generate(
                messages, max_tokens=5, seed=line["outputs"][0]["seed"], return_token_ids=True, **how
            )
            assert line["prompt_token_ids"] == list(reply.prompt_token_ids)
            assert line["prompt_token_ids"] == tokenizer.apply_chat_template(messages, return_dict=False, **how)
            assert line["outputs"][0]["token_ids"] == list(reply.choices[0].token_ids)


def test_a_base_model_needs_a_template_and_runs_with_one(tokenwire, smol_folder, chats, tmp_path):
    base, output, template = tmp_path / "base", tmp_path / "out.jsonl", tmp_path / "chat.jinja"
    shutil.copytree(smol_folder, base, ignore=shutil.ignore_patterns("*.safetensors", "*.jinja"))
    config = json.loads((base / "tokenizer_config.json").read_text())
    template.write_text(config.pop("chat_template"))
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    words = ["batch", chats, "--output", output, "--model", base, "--max-tokens", 3, "--threads", 1]

    # The folder has no weights yet, so these three cannot have loaded any.
    ran = tokenwire(*words)
    assert (ran.code, output.exists()) == (2, False)
    assert "--chat-template" in ran.err
    ran = tokenwire(*words, "--chat-template", template, "--dry-run")
    assert ran.code == 0
    assert "<|im_start|>user\nWho are you?<|im_end|>\n<|im_start|>assistant\n" in ran.out
    ran = tokenwire(*words, "--chat-template", template, "--max-model-len", 8)
    assert ran.code == 2
    assert "no usable row" in ran.err

    (base / "model.safetensors").symlink_to(smol_folder / "model.safetensors")
    before = set(psutil.Process().children(recursive=True))
    ran = tokenwire(*words, "--chat-template", template)
    assert ran.code == 0, ran.err
    assert [(line["reference"], bool(line["outputs"][0]["text"])) for line in read_lines(output)] == [
        ("Nobody.", True),
        ("No", True),
    ]
    assert set(psutil.Process().children(recursive=True)) <= before
