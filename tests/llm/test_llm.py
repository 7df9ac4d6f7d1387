"""The LLM class, as scripts written for vLLM use it."""

import asyncio
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pydantic
import pytest
import torch

from tests.support.processes import serve, wait_until
from tests.support.stepping import assert_greedy, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import tiny_adapter, tiny_checkpoint, tiny_model
from tokenwire import LLM, PoolingParams, SamplingParams
from tokenwire.client import Client
from tokenwire.errors import RequestError, SetupError
from tokenwire.inputs import TokensPrompt
from tokenwire.lora.request import LoRARequest
from tokenwire.sampling_params import StructuredOutputsParams
from tokenwire_backend.logits_processor import LogitsProcessor

PROMPT = some_tokens(20)
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


class Always(LogitsProcessor):
    def __init__(self, token):
        self.token = token

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        logits[self.token] += 1000
        return logits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(
        model=folder, dtype=torch.float32, threads=1, enable_lora=True, max_loras=1, logits_processors=[Always]
    ) as llm:
        yield llm


def test_results_have_vllms_attributes_and_transformers_numbers(llm, folder):
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    [result] = llm.generate(TokensPrompt(prompt_token_ids=PROMPT), params)
    [output], oracle = result.outputs, oracle_model(folder)
    assert (result.prompt, result.prompt_token_ids, result.finished) == (None, PROMPT, True)
    assert (output.index, output.finish_reason, output.stop_reason) == (0, "length", None)
    assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)
    everything = [*PROMPT, *output.token_ids]
    expected = oracle_logits(oracle, everything).log_softmax(-1)[range(len(everything) - 1), everything[1:]]
    positions = [*result.prompt_logprobs[1:], *output.logprobs]
    assert result.prompt_logprobs[0] is None
    assert [each[id].logprob for each, id in zip(positions, everything[1:], strict=True)] == pytest.approx(
        expected.tolist(), abs=1e-3
    )
    assert [[each.rank for each in position.values()] for position in output.logprobs] == [[1, 2]] * 5
    assert output.cumulative_logprob == pytest.approx(float(expected[-5:].sum()), abs=1e-3)


@pytest.mark.slow
def test_its_tokens_are_the_servers(llm, folder):
    settings = {"temperature": 1.2, "top_p": 0.9, "seed": 5, "n": 3, "max_tokens": 12, "logprobs": 0}
    with serve(folder) as server, Client(server.address) as client:
        for prompt, call in (("Once", llm.generate), (HI, llm.chat)):
            reply, [result] = (
                client.generate(prompt, return_token_ids=True, **settings),
                call(prompt, SamplingParams(**settings)),
            )
            assert (result.prompt_token_ids, result.digest) == (reply.prompt_token_ids, reply.digest)
            for output, choice in zip(result.outputs, reply.choices, strict=True):
                assert (output.text, output.token_ids) == (choice.text, choice.token_ids)
                assert output.cumulative_logprob == sum(each.token.logprob for each in choice.logprobs)


def test_prompts_come_in_every_form_and_results_keep_their_order(llm):
    ids = llm.get_tokenizer().encode("Once upon")
    forms = ["Once upon", {"prompt": "Once upon"}, ids, np.array(ids), {"prompt_token_ids": torch.tensor(ids)}]
    lengths = range(len(forms), 0, -1)
    results = llm.generate(iter(forms), [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths])
    longest = llm.generate(ids, GREEDY)[0].outputs[0].token_ids
    assert [each.outputs[0].token_ids for each in results] == [longest[:n] for n in lengths]
    assert llm.generate([]) == []
    assert len(llm.generate("a", SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16
    assert len(llm.generate(["a"] * 600, SamplingParams(max_tokens=1), use_tqdm=False)) == 600


def test_chat_renders_as_the_tokenizer_does(llm):
    conversations = [HI, [{"role": "system", "content": "Be brief"}, *HI]]
    for result, messages in zip(llm.chat(conversations), conversations, strict=True):
        assert result.prompt == llm.get_tokenizer().apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )


def test_stops_structured_outputs_and_processors(llm):
    class Answer(pydantic.BaseModel):
        sure: bool

    def output(**settings):
        return llm.generate("Hi", SamplingParams(max_tokens=60, seed=1, **settings))[0].outputs[0]

    Answer.model_validate_json(
        output(
            structured_outputs=StructuredOutputsParams(
                json=Answer.model_json_schema() | {"additionalProperties": False}
            )
        ).text
    )
    stopped = output(guided_decoding=StructuredOutputsParams(choice=["one, two"]), stop=",")
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == ("one", "stop", ",")
    assert output(logits_processors={"Always": {"token": 50}}, stop_token_ids=[50], detokenize=False).stop_reason == 50
    assert output(logit_bias={60: 100}).token_ids == [60] * 60


def test_embeddings(llm, folder):
    [result] = llm.embed([PROMPT], pooling_params=PoolingParams(dimensions=8))
    with torch.no_grad():
        last = oracle_model(folder).model(torch.tensor([PROMPT])).last_hidden_state[0, -1, :8]
    assert result.outputs.embedding == pytest.approx((last / last.norm()).tolist(), abs=1e-4)
    assert len(llm.embed("a long text", truncate_prompt_tokens=2)[0].prompt_token_ids) == 2


def test_adapters_load_when_first_used(llm, folder, tmp_path):
    paths = [tiny_adapter(tmp_path / str(seed), folder, seed) for seed in range(2)]
    adapters = [LoRARequest("a", 1, paths[0]), None, LoRARequest("b", 2, str(paths[1]))]
    for result, path in zip(
        llm.generate([PROMPT] * 3, GREEDY, lora_request=adapters), [paths[0], None, paths[1]], strict=True
    ):
        assert_greedy(oracle_model(folder, path), PROMPT, result.outputs[0].token_ids)
    [result] = llm.generate(PROMPT, GREEDY, lora_request=LoRARequest("a", 3, paths[1]))
    assert_greedy(oracle_model(folder, paths[1]), PROMPT, result.outputs[0].token_ids)


@pytest.mark.parametrize(
    ("family", "flags"), [("gemma3", {}), ("qwen3_moe", {"quantization": "int8"}), ("gpt2", {"kernels": "reference"})]
)
def test_weights_from_tensors_give_the_bits_of_a_fresh_start(tmp_path, family, flags):
    params = SamplingParams(temperature=0, logprobs=1, ignore_eos=True)
    with LLM(tiny_checkpoint(tmp_path / "new", family, seed=1), **flags) as fresh:
        [expected] = fresh.generate(PROMPT, params)
    with LLM(tiny_checkpoint(tmp_path / "old", family), **flags) as llm:
        [before] = llm.generate(PROMPT, params)
        with pytest.raises(RequestError, match="lack"):
            llm.update_weights(list(tiny_model(family, seed=1).named_parameters())[1:])
        digest = llm.update_weights(tiny_model(family, seed=1).state_dict())
        [after] = llm.generate(PROMPT, params)
    assert before.outputs != after.outputs == expected.outputs
    assert before.digest != after.digest == digest


@pytest.mark.parametrize("bad", ["", [10**6], "word " * 3000, None, {"text": "Hi"}, object()])
def test_a_bad_prompt_names_its_index_before_any_runs(llm, bad):
    stats = llm._server._state._dispatcher._engine.stats
    before = stats.prompt_tokens
    with pytest.raises(ValueError, match=r"^prompt 2: ") as caught:
        llm.generate(["a", "b", bad])
    assert (caught.value.index, stats.prompt_tokens) == (2, before)


def test_wrong_arguments_are_named(llm, folder, caplog):
    with pytest.raises(ValueError, match="temperature"):
        llm.generate("a", SamplingParams(temperatur=1))
    with pytest.raises(ValueError, match="2 entries for 1 prompts"):
        llm.generate("a", [GREEDY, GREEDY])
    with pytest.raises(SetupError, match="did you mean --max-model-len"):
        LLM(folder, max_modle_len=5)
    with pytest.raises(SetupError, match="one engine in this process, so data_parallel_size must be 1"):
        LLM(folder, data_parallel_size=2)
    LLM(folder, trust_remote_code=True, swap_space=4, port=1, enforce_eager=False, max_model_len=64).close()
    assert all(word in caplog.text for word in ("--trust-remote-code", "--swap-space", "port is not needed"))


async def test_it_works_inside_a_running_event_loop(folder):
    with LLM(folder) as llm:
        assert llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids
    await asyncio.sleep(0)


def test_dropping_it_frees_the_model_its_threads_and_its_processes(folder):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    llm = LLM(folder)
    llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+")))
    model = weakref.ref(llm._server._state._dispatcher._engine.runner.model)
    del llm
    assert model() is None
    wait_until(
        lambda: {each for each in threading.enumerate() if "tqdm" not in repr(type(each))} <= threads, timeout=20
    )
    assert set(psutil.Process().children()) <= children


SCRIPT = """
import os, signal, sys, threading
import tokenwire
assert "torch" not in sys.modules
from tokenwire import LLM, SamplingParams

llm = LLM(sys.argv[1], tensor_parallel_size=int(sys.argv[2]), max_num_seqs=2)
engine = llm._server._state._dispatcher._engine
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    llm.generate(["a"] * 5000, SamplingParams(max_tokens=100, ignore_eos=True))
except KeyboardInterrupt:
    print(len(llm.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids), engine.busy)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_cancels_the_work_in_a_script_with_no_main_guard(folder, tmp_path, ranks):
    (tmp_path / "script.py").write_text(SCRIPT)
    ran = subprocess.run(
        [sys.executable, tmp_path / "script.py", folder, str(ranks)], capture_output=True, text=True, timeout=200
    )
    assert (ran.returncode, ran.stdout, "Traceback" in ran.stderr) == (0, "3 False\n", False), ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "words"), [("offline_chat.py", "Paris"), ("sample_and_update.py", "round 3")])
def test_the_examples_run(name, words):
    path = Path(__file__).parents[2] / "examples" / name
    ran = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=500)
    assert ran.returncode == 0 and words in ran.stdout, ran.stdout + ran.stderr
