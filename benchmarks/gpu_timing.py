"""The timings of benchmarks/gpu.py: the card's own limits, then tokenwire and transformers against them.

A step is timed on the wall clock, so it includes the scheduler, the sampler and every copy.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.gpu_setup import SHAPES, Shape, make_engine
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
    long_context: int = 32768
    turn: int = 100  # new tokens after a cached long context
    arrivals: tuple[int, ...] = (70, 450, 130, 260, 30, 340, 190, 100)  # one of these prompts joins each decode step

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


_SMOKE = _Load(
    "cpu",
    torch.float32,
    batches=(1, 2),
    context=4,
    steps=1,
    prompts=1,
    prompt_len=24,
    prefills=1,
    long_context=40,
    turn=3,
    arrivals=(5,),
)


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
        self._engine = make_engine(settings, load is _SMOKE, deterministic=deterministic)
        self._long_prompt = self._prompt(load.long_context)

    def prefill(self) -> float:
        load = self._load
        return load.seconds(
            lambda: self._read([self._prompt(load.prompt_len) for _ in range(load.prompts)]), load.prefills
        )

    def decode(self, batch: int) -> float:
        return self._while_decoding([self._prompt(self._load.context) for _ in range(batch)], self._step)

    def arrivals(self, batch: int) -> float:
        prompts = iter([self._prompt(length) for length in self._load.arrivals * (self._load.steps + 1)])

        def step() -> None:
            self._add([next(prompts)], max_tokens=1)
            self._step()

        return self._while_decoding([self._prompt(self._load.context) for _ in range(batch)], step)

    def long_prefill(self) -> float:
        """Also leaves the long prompt in the prefix cache."""
        self._require_room(1, self._load.long_context + self._load.turn + self._load.steps + 32)
        started = time.perf_counter()
        self._read([self._long_prompt])
        return time.perf_counter() - started

    def long_decode(self) -> float:
        return self._while_decoding([self._long_prompt], self._step)

    def cached_turn(self) -> float:
        """From the request to its first token, so hashing the prefix counts too."""
        load, stats = self._load, self._engine.stats
        self._require_room(1, load.long_context + load.turn + 1)
        hits = stats.prefix_cache_hits
        seconds = load.seconds(lambda: self._read([self._long_prompt + self._prompt(load.turn)]), load.prefills)
        assert stats.prefix_cache_hits - hits > load.prefills * load.long_context, "the prefix was not cached"
        return seconds

    def _while_decoding(self, prompts: list[list[int]], step: Callable[[], object]) -> float:
        load, engine, batch = self._load, self._engine, len(prompts)
        # Early sequences decode while the later ones are still prefilled.
        lead = 4 + (batch - 1) * len(prompts[0]) // (engine.runner.limits.max_tokens - batch)
        self._require_room(batch, len(prompts[0]) + lead + load.steps + 8)
        ids = self._add(prompts, max_tokens=lead + load.steps + 8)
        waiting = set(ids)
        while waiting:
            waiting -= self._step()
        seconds = load.seconds(step, load.steps)
        assert engine.scheduler.running.keys() >= set(ids), "the batch shrank while it was timed"
        assert not engine.scheduler.waiting, "prompts were left waiting"
        for each in ids:
            engine.abort(each)
        self._read([])
        return seconds

    def _require_room(self, sequences: int, length: int) -> None:
        cache = self._engine.scheduler.cache
        if sequences * -(-length // cache.block_size) > cache.num_blocks:
            raise torch.OutOfMemoryError

    def _prompt(self, length: int) -> list[int]:
        return torch.randint(self._vocab_size, (length,)).tolist()

    def _read(self, prompts: list[list[int]]) -> None:
        self._add(prompts, max_tokens=1)
        while self._engine.busy:
            self._step()

    def _add(self, prompts: list[list[int]], max_tokens: int) -> list[int]:
        params = SamplingParams(max_tokens, temperature=0)
        requests = [EngineRequest(next(self._ids), prompt, params) for prompt in prompts]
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


@dataclass(frozen=True)
class _Case:
    name: str
    run: Callable[[], float]
    sequences: int
    new: float  # tokens of each
    context: float  # after them


def _cases(model: _Tokenwire | _Transformers, shape: Shape, load: _Load) -> Iterator[_Case]:
    context, long = load.context + load.steps // 2, load.long_context
    for batch in load.batches:
        yield _Case(f"decode at batch {batch}", partial(model.decode, batch), batch, 1, context)
    yield _Case("prefill", model.prefill, load.prompts, load.prompt_len, load.prompt_len)
    if shape.every_case and isinstance(model, _Tokenwire):
        yield _Case("long prefill", model.long_prefill, 1, long, long)
        yield _Case("long decode", model.long_decode, 1, 1, long)
        yield _Case("turn on a cached prefix", model.cached_turn, 1, load.turn, long + load.turn)


def _work(shape: Shape, case: _Case, element_size: int) -> tuple[float, float]:
    """The fewest bytes that a step can read, and the fewest FLOPs that it can do. Experts are taken to be even."""
    settings, sequences, new = shape.settings, case.sequences, case.new
    layers, size = settings["num_hidden_layers"], settings["hidden_size"]
    queries, keys = (settings[name] * settings["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    experts, top_k = settings.get("num_experts", 1), settings.get("num_experts_per_tok", 1)
    qkv, mlp = (
        size * (queries + 2 * keys),
        3 * size * settings.get("moe_intermediate_size", settings["intermediate_size"]),
    )
    rest, head = size * queries + top_k * mlp, size * settings["vocab_size"]
    experts_read = experts * (1 - (1 - top_k / experts) ** (sequences * new))
    weights = layers * (qkv + size * queries + experts_read * mlp) * shape.weight_bits / 8
    reads = weights + element_size * (layers * sequences * case.context * 2 * keys + head)
    # Only a sequence's last token needs the last layer's MLP and the head.
    per_token = layers * (qkv + 2 * queries * (case.context - (new - 1) / 2)) + (layers - 1) * rest
    return reads, 2 * sequences * (new * per_token + rest + head)


def time_model(name: str, mode: str, limits: Figures, smoke: bool) -> dict[str, Figures]:
    """Figures for each case. One that does not fit in the card's memory has none."""
    shape, load = SHAPES[name], _SMOKE if smoke else _Load()
    model: _Tokenwire | _Transformers
    if mode == "transformers":
        model = _Transformers(shape.settings, load)
    else:
        model = _Tokenwire(shape.settings, load, mode == "deterministic")
    results: dict[str, Figures] = {}

    def report(case: str, figures: Figures) -> None:
        results[case] = figures
        line = ", ".join(f"{key.replace('_', ' ')} {value:.5g}" for key, value in figures.items())
        print(f"        {name}, {mode}: {case}: {line or 'does not fit in the memory of this card'}", flush=True)

    for case in _cases(model, shape, load):
        try:
            seconds = case.run()
        except torch.OutOfMemoryError:
            report(case.name, {})
            continue
        figures = {"ms": 1000 * seconds, "tokens_per_s": case.sequences * case.new / seconds}
        if limits:
            reads, flops = _work(shape, case, load.dtype.itemsize)
            figures["share_of_bandwidth"] = reads / seconds / limits["bandwidth"]
            figures["share_of_matmul"] = flops / seconds / limits["flops"]
        report(case.name, figures)

    batch = load.batches[1]
    decode, prefill = results[f"decode at batch {batch}"], results["prefill"]
    if shape.every_case and isinstance(model, _Tokenwire) and decode and prefill:
        seconds, tokens = model.arrivals(batch), sum(load.arrivals) / len(load.arrivals)
        steady = decode["ms"] / 1000 + tokens / prefill["tokens_per_s"]  # the same tokens, each kind at its own rate
        figures = {"ms": 1000 * seconds, "tokens_per_s": (batch + tokens) / seconds}
        report("arrivals", figures | {"time_over_steady": seconds / steady})
    return results
