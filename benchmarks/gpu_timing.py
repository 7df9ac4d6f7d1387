"""The timings of benchmarks/gpu.py: the card's own limits, then tokenwire and transformers against them.

A step is timed on the wall clock, so it includes the scheduler, the sampler and every copy.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.gpu_setup import SHAPES, SMOKE_SHAPES, make_engine
from tokenwire_backend.engine.request import EngineRequest, SamplingParams

Figures = dict[str, float]


@dataclass(frozen=True)
class _Load:
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    batches: tuple[int, ...] = (1, 32, 256)
    context: int = 128  # before the first decode step
    steps: int = 32
    prompts: int = 2  # in a prefill step
    prompt_len: int = 2048
    prefills: int = 3

    def seconds(self, work: Callable[[], object], times: int) -> float:
        """The mean time of `work`, after one call to warm it up."""
        wait = torch.cuda.synchronize if self.device == "cuda" else torch.cpu.synchronize
        work()
        wait()
        start = time.perf_counter()
        for _ in range(times):
            work()
        wait()
        return (time.perf_counter() - start) / times


_SMOKE = _Load("cpu", torch.float32, batches=(1, 2), context=4, steps=1, prompts=1, prompt_len=24, prefills=1)


def measure_limits(smoke: bool) -> Figures:
    load, size = (_SMOKE, 256) if smoke else (_Load(), 8192)
    a, b, out = (torch.randn(size, size, dtype=load.dtype, device=load.device) for _ in range(3))
    flops = 2 * size**3 / load.seconds(lambda: torch.mm(a, b.T, out=out), 50)
    # Far larger than any cache. A decode step mostly reads, so the better of a read and a copy counts.
    source, target = torch.randn(2, 4 * size * size, device=load.device)
    read = source.nbytes / load.seconds(source.sum, 50)
    bandwidth = max(read, 2 * source.nbytes / load.seconds(lambda: target.copy_(source), 50))
    print(f"        limits: {bandwidth / 1e9:.0f} GB/s, {flops / 1e12:.1f} TFLOP/s", flush=True)
    return {"bandwidth": bandwidth, "flops": flops}


class _Tokenwire:
    def __init__(self, settings: dict[str, Any], load: _Load, deterministic: bool) -> None:
        self._load, self._ids, self._vocab_size = load, itertools.count(), settings["vocab_size"]
        self._engine = make_engine(
            settings,
            load is _SMOKE,
            deterministic=deterministic,
            enable_prefix_caching=False,
            max_model_len=2 * load.prompt_len,
        )

    def prefill(self) -> float:
        def work() -> None:
            self._add(self._load.prompts, self._load.prompt_len, max_tokens=1)
            while self._engine.busy:
                self._step()

        return self._load.seconds(work, self._load.prefills)

    def decode(self, batch: int) -> float:
        load, engine = self._load, self._engine
        # Early sequences decode while the later ones are still prefilled.
        lead = 4 + batch * load.context // (engine.runner.limits.max_tokens - batch)
        blocks = -(-(load.context + lead + load.steps + 2) // engine.runner.limits.block_size)
        if batch * blocks > engine.scheduler.cache.num_blocks:
            raise torch.OutOfMemoryError
        ids = self._add(batch, load.context, max_tokens=lead + load.steps + 8)
        waiting = set(ids)
        while waiting:
            waiting -= self._step()
        seconds = load.seconds(self._step, load.steps)
        assert len(engine.scheduler.running) == batch, "the batch shrank while it was timed"
        for each in ids:
            engine.abort(each)
        while engine.busy:
            self._step()
        return seconds

    def _add(self, count: int, length: int, max_tokens: int) -> list[int]:
        prompts = torch.randint(self._vocab_size, (count, length)).tolist()
        requests = [
            EngineRequest(next(self._ids), prompt, SamplingParams(max_tokens, temperature=0)) for prompt in prompts
        ]
        for request in requests:
            self._engine.add(self._engine.input_processor.prepare(request))
        return [request.id for request in requests]

    def _step(self) -> set[int]:
        outputs = self._engine.step()
        for output in outputs:
            if output.error:
                raise output.error
        return {output.id for output in outputs}


class _Transformers:
    """Its eager forward pass with SDPA and the default cache: what `generate` runs, less that loop's own costs."""

    def __init__(self, settings: dict[str, Any], load: _Load) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        rest = dict(settings)
        config = AutoConfig.for_model(rest.pop("model_type"), **rest)
        with torch.device(load.device):
            self._model = AutoModelForCausalLM.from_config(config, dtype=load.dtype).eval().requires_grad_(False)
        self._load, self._vocab_size = load, settings["vocab_size"]

    def prefill(self) -> float:
        load = self._load
        return load.seconds(lambda: self._start(load.prompts, load.prompt_len), load.prefills)

    def decode(self, batch: int) -> float:
        output = self._start(batch, self._load.context)

        def step() -> None:
            nonlocal output
            output = self._model(output.logits.argmax(-1), past_key_values=output.past_key_values)

        return self._load.seconds(step, self._load.steps)

    def _start(self, count: int, length: int) -> Any:
        prompts = torch.randint(self._vocab_size, (count, length), device=self._load.device)
        return self._model(prompts, use_cache=True, logits_to_keep=1)


def _work(settings: dict[str, Any], sequences: int, new: int, context: float, element_size: int) -> tuple[float, float]:
    """The fewest bytes that a step can read, and the fewest FLOPs that it can do."""
    layers, size = settings["num_hidden_layers"], settings["hidden_size"]
    queries, keys = (settings[name] * settings["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    qkv, rest = size * (queries + 2 * keys), size * (queries + 3 * settings["intermediate_size"])
    head = size * settings["vocab_size"]
    reads = layers * (qkv + rest + sequences * context * 2 * keys) + head
    # Only a sequence's last token needs the last layer's MLP and the head.
    per_token = layers * (qkv + 2 * queries * (context - (new - 1) / 2)) + (layers - 1) * rest
    return element_size * reads, 2 * sequences * (new * per_token + rest + head)


def time_model(shape: str, mode: str, limits: Figures, smoke: bool) -> Figures:
    settings, load = (SHAPES | SMOKE_SHAPES)[shape], _SMOKE if smoke else _Load()
    model = _Transformers(settings, load) if mode == "transformers" else _Tokenwire(settings, load, mode != "default")
    figures = {}
    for batch in (*load.batches, None):
        case = "prefill" if batch is None else f"decode at batch {batch}"
        sequences, new, context = (
            (load.prompts, load.prompt_len, load.prompt_len)
            if batch is None
            else (batch, 1, load.context + load.steps // 2)
        )
        try:
            seconds = figures[case] = model.prefill() if batch is None else model.decode(batch)
        except torch.OutOfMemoryError:
            print(f"        {shape}, {mode}: {case}: does not fit in this card's memory", flush=True)
            continue
        line = (
            f"        {shape}, {mode}: {case}: {1000 * seconds:.2f} ms a step, {sequences * new / seconds:.0f} tokens/s"
        )
        if limits:
            reads, flops = _work(settings, sequences, new, context, load.dtype.itemsize)
            memory = figures[f"{case}, bandwidth"] = reads / seconds / limits["bandwidth"]
            matmul = figures[f"{case}, matmul"] = flops / seconds / limits["flops"]
            line += f", {memory:.0%} of the bandwidth limit, {matmul:.0%} of the matmul limit"
        print(line, flush=True)
    return figures


def compare(figures: dict[tuple[str, str], Figures], smoke: bool) -> None:
    """Prints how the modes compare, and which targets were met. What was not measured is left out."""
    cases = [*(f"decode at batch {batch}" for batch in (_SMOKE if smoke else _Load()).batches), "prefill"]

    def verdict(met: bool) -> str:
        return "not judged on a CPU" if smoke else "met" if met else "MISSED"

    for (shape, mode), theirs in figures.items():
        ours = figures.get((shape, "default"), {})
        for case in (case for case in cases if case in ours and case in theirs and mode != "default"):
            ratio = theirs[case] / ours[case]
            target = f" (target 1.20: {verdict(ratio <= 1.2)})" * (mode == "deterministic")
            print(f"{shape}, {case}: {mode} takes {ratio:.2f} times as long as the default{target}")
    shape = next(iter(SMOKE_SHAPES if smoke else SHAPES))
    for name, least in (("decode at batch 1, bandwidth", 0.75), ("prefill, matmul", 0.65)):
        if (share := figures.get((shape, "default"), {}).get(name)) is not None:
            print(f"{shape}, {name}: {share:.0%} of the limit (target {least:.0%}: {verdict(share >= least)})")
