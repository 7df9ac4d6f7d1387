"""Start-up, CUDA graphs and the overlapped loop as on a GPU: Triton's interpreter on a recording stand-in."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch

from tests.support.engines import advance, request, run, submit
from tests.support.stand_in import StandIn
from tests.support.stepping import oracle_logits, oracle_model
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend import models
from tokenwire_backend.build import assemble_engine, build_backend
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime import warmup
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.runtime.inputs import InputBuffers
from tokenwire_backend.runtime.kernel_choice import KernelChoice
from tokenwire_backend.runtime.worker import capture_graphs
from tokenwire_kernels import selfcheck
from tokenwire_kernels.selfcheck.checks import OpChecks

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.environ.get("TRITON_INTERPRET") != "1", reason="with a GPU, benchmarks/gpu.py checks the real thing"
    ),
]


class Gpu(StandIn):
    kind = "cuda"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    adapter = tiny_adapter(tmp_path_factory.mktemp("adapter"), folder)
    return EngineOptions(
        model=str(folder),
        dtype="float32",
        lora_modules=(f"tuned={adapter}",),
        max_num_seqs=4,
        max_num_batched_tokens=8,
        max_model_len=64,
        num_gpu_blocks_override=12,
        num_speculative_tokens=1,
    )


@pytest.fixture(scope="module")
def backend(options):
    return build_backend(options, Gpu())


@pytest.fixture
def runner(backend):
    runner = backend.worker.runner
    if not len(runner.graphs):
        runner.capture_graphs()
    return runner


@pytest.fixture
def overlapped(backend, runner, options, monkeypatch):
    monkeypatch.setattr(runner, "limits", dataclasses.replace(runner.limits, max_drafts=0))
    return assemble_engine(options, backend.worker, backend.engine.input_processor)


def assert_greedy(options, ask, result):
    adapter = options.lora_modules[0].partition("=")[2] if ask.adapter else None
    logits = oracle_logits(oracle_model(options.model, adapter), ask.prompt + result.tokens)[len(ask.prompt) - 1 : -1]
    assert len(result.tokens) == ask.params.max_tokens
    chosen = logits.log_softmax(-1)[range(len(logits)), result.tokens]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(chosen.tolist(), abs=1e-3)
    assert ask.params.logit_bias or result.tokens == logits.argmax(-1).tolist()


def count_steps(runner, monkeypatch):
    steps, forward = [], runner.forward
    monkeypatch.setattr(runner, "forward", lambda step, samples: steps.append(step) or forward(step, samples))
    return steps


def test_start_up_checks_everything_and_captures_each_bucket(backend):
    assert backend.worker.fallbacks == []
    assert backend.worker.runner.kernels.name == "triton"
    assert len(backend.worker.runner.graphs) == len([1, 2, 4]) + len([1, 2, 4, 8]) + len([8])


def test_padded_replays_in_the_overlapped_loop_give_transformers_tokens(overlapped, options, monkeypatch):
    asks = [
        request(1, [30, 31], 6, logprobs=0, ignore_eos=True, adapter="tuned"),
        request(2, [40], 3, logprobs=0, ignore_eos=True),
        request(0, range(10, 24), 5, logprobs=0, ignore_eos=True),  # crosses into a second block
    ]
    before, steps = overlapped.runner.replays, count_steps(overlapped.runner, monkeypatch)
    for ask, result in zip(asks, run(overlapped, *asks), strict=True):
        assert_greedy(options, ask, result)
    assert overlapped.runner.replays - before == len(steps)
    assert any(step.in_flight_at and max(step.query_lens) > 1 for step in steps)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"linear_num_key_heads": 1, "linear_num_value_heads": 1}),
        ("deepseek_v32", {"num_hidden_layers": 1}),
        ("gemma3", {}),
        ("mixtral", {"num_hidden_layers": 1}),
    ],
)
def test_graphs_replay_recurrent_state_latents_groups_of_layers_and_experts(
    tmp_path, options, family, settings, monkeypatch
):
    monkeypatch.setattr(KernelChoice, "check_ops", lambda self, *_: setattr(self, "capturable", True))
    monkeypatch.setattr(warmup, "warm_up", lambda *_: None)
    monkeypatch.setattr(warmup, "largest_step", lambda *_: None)
    flags = {"lora_modules": (), "num_speculative_tokens": 0, "max_num_seqs": 2, "max_num_batched_tokens": 16}
    options = dataclasses.replace(options, model=str(tiny_checkpoint(tmp_path, family, **settings)), **flags)
    engine = build_backend(options, Gpu()).engine
    asks = [request(id, range(10, 10 + length), 4, logprobs=0, ignore_eos=True) for id, length in enumerate((2, 21))]
    before, steps = engine.runner.replays, count_steps(engine.runner, monkeypatch)
    for ask, result in zip(asks, run(engine, *asks), strict=True):
        assert_greedy(options, ask, result)
    assert engine.overlap and engine.runner.replays - before == len(steps)


def test_steps_with_drafts_are_replayed_and_overlapped_too(backend, runner, options, monkeypatch):
    engine, before, steps = backend.engine, runner.replays, count_steps(runner, monkeypatch)
    asks = [request(0, [50] * 5, 8, logprobs=0, logit_bias={50: 100}), request(1, [30], 4, logprobs=0, ignore_eos=True)]
    for ask, result in zip(asks, run(engine, *asks), strict=True):
        assert_greedy(options, ask, result)
    assert engine.stats.accepted_tokens and runner.replays - before == len(steps)
    assert any(step.in_flight_drafts for step in steps)


def test_a_step_after_drafts_waits_only_for_its_tokens(backend, runner, monkeypatch):
    engine, device, steps = backend.engine, runner.device, count_steps(runner, monkeypatch)
    submit(engine, request(0, [50] * 5, 9, logit_bias={50: 100}))
    results = advance(engine, {}, steps=1)
    waits = device.waits
    with device.watch.active():
        advance(engine, results, steps=2)
    assert device.waits - waits == 2 and steps[-1].in_flight_drafts
    assert advance(engine, results)[0].tokens == [50] * 9


def test_a_steady_decode_step_waits_only_for_its_tokens(overlapped):
    device = overlapped.runner.device
    busy = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {5: 1}, "min_tokens": 9}
    submit(overlapped, request(0, [7, 8], 9, **busy), request(1, [9], 9, ignore_eos=True, bad_words=((5,),)))
    results = advance(overlapped, {}, steps=2)
    waits = device.waits
    with device.watch.active():
        advance(overlapped, results, steps=2)
    assert device.waits - waits == 2
    assert [len(result.tokens) for result in results.values()] == [3, 3]


def test_the_stand_in_catches_a_hidden_sync():
    x = torch.ones(3)
    for read in (lambda: x.sum().item(), x.tolist, lambda: x[x > 0], lambda: bool(x[0])):
        with pytest.raises(RuntimeError, match="waits for the device"):
            Gpu().capture(read)


def choice_of(options, kernels, **flags):
    options = dataclasses.replace(options, kernels=kernels, **flags)
    return KernelChoice(options, Gpu(), models.build_model(models.read_config(Path(options.model))), 1)


@pytest.mark.parametrize("fault", ["rebound buffer", "hidden sync"])
def test_broken_graphs_fall_back_under_auto_and_are_fatal_otherwise(runner, options, fault, monkeypatch, caplog):
    sound = InputBuffers.batch

    def batch(self, shape):
        made = sound(self, shape)
        copied = torch.tensor(made.token_ids.tolist()) if fault == "hidden sync" else torch.from_numpy(ids(self, shape))
        return dataclasses.replace(made, token_ids=copied.int())

    def ids(inputs, shape):
        return inputs._host["token_ids"][: shape.tokens].copy()

    monkeypatch.setattr(InputBuffers, "batch", batch)
    monkeypatch.setattr(runner, "limits", dataclasses.replace(runner.limits, max_seqs=1, max_drafts=0))
    runner.graphs.clear()
    choice = choice_of(options, "auto")
    capture_graphs(runner, choice, 12)
    assert choice.fallbacks == ["cuda_graphs"] and len(runner.graphs) == 0
    assert "FALLING BACK: CUDA graphs failed their self-check" in caplog.text
    with pytest.raises(SetupError, match=r"--kernels triton: CUDA graphs failed"):
        capture_graphs(runner, choice_of(options, "triton"), 12)


def test_sound_graphs_pass_their_check(runner):
    assert warmup.check_graphs(runner, 12) is None


def test_a_wrong_op_falls_back_under_auto_and_is_fatal_otherwise(backend, options, caplog):
    def check(kernels, **flags):
        choice = choice_of(options, kernels, **flags)
        choice.kernels.gather = lambda out, x, rows: out.zero_()
        choice.check_ops(backend.worker.runner.model, torch.float32, 0)
        return choice

    choice = check("auto")
    assert choice.fallbacks == ["gather"] and choice.capturable
    assert "FALLING BACK: the Triton op gather failed its self-check" in caplog.text
    out = torch.zeros(1, 1)
    choice.kernels.gather(out, torch.tensor([[1.0], [2.0]]), torch.tensor([1], dtype=torch.int32))
    assert out.item() == 2
    with pytest.raises(SetupError, match=r"--kernels triton: the Triton op gather failed"):
        check("triton")


@pytest.mark.parametrize(
    ("card_has_fp8", "flags", "expected"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"fp8_arithmetic": False}, False),
        (True, {"quantization": None}, False),
        (True, {"dtype": "float32"}, False),
    ],
)
def test_fp8_arithmetic_is_used_where_it_can_be_and_is_in_the_fingerprint(
    options, card_has_fp8, flags, expected, monkeypatch
):
    device = Device()
    device.multiplies_fp8 = card_has_fp8
    flags = {"kernels": "triton", "dtype": "bfloat16", "quantization": "fp8", "lora_modules": ()} | flags
    worker = build_backend(dataclasses.replace(options, **flags), device).worker
    assert worker.runner.kernels.fp8_arithmetic == ("fp8" in worker.fingerprint.split()) == expected


def test_fp8_arithmetic_that_fails_its_check_gives_way_to_16_bits(options, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("not on this card")

    def check_linear(kernels, *, dtype, matrices, **_):
        like = next(each.quantized for each in matrices if each.quantized)
        try:
            OpChecks(kernels, dtype, dtype, 32, 16, False, like).gated_linear(16, 0)
        except RuntimeError as error:
            return {"linear": str(error)}
        return {}

    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    monkeypatch.setattr(selfcheck, "check_ops", check_linear)
    monkeypatch.setattr(Gpu, "multiplies_fp8", True)
    flags = {"dtype": "bfloat16", "quantization": "fp8", "lora_modules": (), "kernels": "reference"}
    model = build_backend(dataclasses.replace(options, **flags)).worker.runner.model
    choice = choice_of(options, "auto")
    choice.check_ops(model, torch.bfloat16, 0)
    assert choice.fallbacks == ["fp8_arithmetic"] and not choice.kernels.fp8_arithmetic and choice.capturable
    assert "not on this card, so FP8 weights are multiplied in 16 bits" in caplog.text
    with pytest.raises(SetupError, match="--kernels triton: FP8 arithmetic failed"):
        choice_of(options, "triton").check_ops(model, torch.bfloat16, 0)
