"""A real model on the transformers fallback, through real processes."""

import json
import os

import pytest
import torch

from tests.support import ROOT
from tests.support.calls import ask, stub
from tests.support.processes import backend, frontend, wait_until
from tokenwire._common.replies import join

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three largest cities of France are"
FLAGS = ("--model-impl", "transformers", "--dtype", "float32", "--threads", 1, "--max-model-len", 256)
HOLD = ("--logits-processors", "tests.support.holding:Hold")


def test_a_stream_outlives_its_backend_with_the_tokens_of_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    held, env = tmp_path / "held", {"PYTHONPATH": str(ROOT)}
    hold = {"Hold": json.dumps({"position": 8, "path": str(held)})}
    backends = [backend(MODEL, *FLAGS, *HOLD, env=env) for _ in range(2)]
    with backends[0], backends[1], frontend(*backends) as server:
        assert "LlamaForCausalLM runs through transformers" in backends[0].logs()
        wait_until(lambda: server.metric("ready_backends") == 2)
        client = stub(server)
        stream = client.GenerateStream(
            ask(PROMPT, max_tokens=16, temperature=0, ignore_eos=True, return_token_ids=True, logits_processors=hold)
        )
        wait_until(lambda: os.path.lexists(held))
        next(each for each in backends if each.process.pid == int(os.readlink(held))).kill()
        tokens = list(join(stream).choices[0].token_ids)
        assert server.metric("failovers_total") == 1

    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids
    logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(torch.tensor([prompt + tokens])).logits
    assert len(tokens) == 16 and tokens == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
