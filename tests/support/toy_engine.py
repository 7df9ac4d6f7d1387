"""The real engine around a toy model, and a sequential oracle that shares none of the engine's code.

The toy stores token ids where a real model stores keys and values, and reads them back through the
block table. Its logits hash the whole context, so one wrong slot changes every later logprob. Its recurrent
state is that context again, which must equal the one in the blocks. So must what its windows see.
"""

import math
import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from tokenwire_backend.build import assemble_engine
from tokenwire_backend.cache.groups import Window
from tokenwire_backend.engine.adapter_registry import AdapterRegistry
from tokenwire_backend.engine.input_processor import InputProcessor
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.models import PoolingConfig
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.runtime.inputs import StepLimits
from tokenwire_backend.runtime.runner import ModelRunner
from tokenwire_backend.runtime.worker import ModelWorker
from tokenwire_backend.sampling.setup import SamplingSetup
from tokenwire_backend.weights.adapter_weights import LoraCapacity
from tokenwire_kernels.reference import ReferenceKernels

VOCAB = 12
EOS = 0
POISON = VOCAB  # a context that holds this id gives NaN; the model can read it but never writes it
ADAPTERS = ("red", "blue", "green")
KERNELS = ReferenceKernels(torch.device("cpu"))


def toy_logits(context, adapter=-1):
    if POISON in context:
        return np.full(VOCAB + 1, np.nan, dtype=np.float32)
    logits = np.random.default_rng(zlib.crc32(bytes([*context, adapter + 1]))).normal(size=VOCAB + 1)
    logits[1 + context[-1] % 5] += 3  # a habit, so that drafts are often right
    logits[POISON] = -50
    return logits.astype(np.float32)


@dataclass(frozen=True)
class ToyAdapter:
    name: str
    digest: str


class ToyStore:
    slots_with_copies = frozenset()

    def __init__(self):
        self.adapter_in_slot = np.full(len(ADAPTERS) + 1, -1)  # the last entry is for slot -1

    def write_adapter(self, slot, adapter):
        self.adapter_in_slot[slot] = ADAPTERS.index(adapter.name)


class ToyModel:
    vocab_size = VOCAB + 1
    attention_break_even = 1000
    is_encoder = False
    classifier = None

    def __init__(self, num_blocks, block_size, max_tokens, recurrent, windows):
        self.cache_windows = (Window(), *windows)
        self.layer_groups = SimpleNamespace(scales=[1] * len(self.cache_windows))
        self.state_bytes = int(recurrent)
        self.states = {}
        self.hidden, self.inbox = torch.zeros(max_tokens, VOCAB + 1), torch.zeros(max_tokens, 1)
        self.cache = np.full((num_blocks * len(self.cache_windows), block_size, 2), 99)
        self.tokens_computed = 0
        self.store = ToyStore()

    def run(self, batch, caches, slots_with_copies):
        starts, positions = batch.query_starts.numpy(), batch.positions.numpy()
        slots = batch.slots.numpy()
        assert len(set(slots)) == len(slots)
        adapters = self.store.adapter_in_slot[batch.adapters.numpy()]
        self.cache.reshape(-1, 2)[slots] = np.stack([batch.token_ids.numpy(), adapters], axis=1)
        self.tokens_computed += len(slots)
        for group in range(1, len(self.cache_windows)):
            self.fill_and_check_window(batch, group)
        if self.state_bytes:
            self.advance_states(batch, adapters)
        for index, row in enumerate(batch.output_rows.tolist()):
            sequence = np.searchsorted(starts, row, side="right") - 1
            assert positions[starts[sequence + 1] - 1] + 1 == batch.context_lens[sequence]
            blocks = batch.block_table[batch.table_rows[sequence]].numpy()
            context = self.cache[blocks].reshape(-1, 2)[: positions[row] + 1]
            [adapter] = set(context[:, 1])
            self.hidden[index] = torch.from_numpy(toy_logits(context[:, 0].tolist(), adapter))

    def fill_and_check_window(self, batch, group):
        """What a window's layers see must be the end of the whole context."""
        own, window, flat = batch.for_group(group), self.cache_windows[group], self.cache.reshape(-1, 2)
        flat[own.slots.numpy()] = flat[batch.slots.numpy()]
        for sequence, (start, length) in enumerate(zip(batch.query_starts, batch.context_lens, strict=False)):
            seen = slice(window.first_visible(int(batch.positions[start])), int(length))
            ours, whole = (self.cache[each.block_table[each.table_rows[sequence]].numpy()] for each in (own, batch))
            assert ours.reshape(-1, 2)[seen].tolist() == whole.reshape(-1, 2)[seen].tolist()

    def advance_states(self, batch, adapters):
        starts, targets, tokens = batch.query_starts.tolist(), batch.state_targets.tolist(), batch.token_ids.tolist()
        sources = batch.state_sources.tolist()
        for sequence, source in enumerate(sources):
            start, stop = starts[sequence : sequence + 2]
            written = {slot for slot in targets[start:stop] if slot >= 0}
            assert written.isdisjoint(
                [*sources[:sequence], *sources[sequence + 1 :], *targets[:start], *targets[stop:]]
            )
            state = self.states[source] if source >= 0 else []
            for row in range(start, stop):
                state = self.states[targets[row]] = [*state, [tokens[row], adapters[row]]]
            blocks = batch.block_table[batch.table_rows[sequence]].numpy()
            assert state == self.cache[blocks].reshape(-1, 2)[: batch.context_lens[sequence]].tolist()

    def compute_logits(self, out, hidden, adapter_slots):
        out.copy_(hidden)


class Overlapping(Device):
    asynchronous = True


class LastOfStages(TensorParallelGroup):
    """The earlier stages do nothing, and the toy model runs when a step is finished."""

    def __init__(self, stages):
        self.size = self.num_stages = stages


class NoThreeAlike(LogitsProcessor):
    """Depends on the history, and can be told to raise."""

    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        if self.fail_at is not None and list(output_token_ids[-2:]) == self.fail_at:
            raise ValueError("as asked")
        history = [*prompt_token_ids, *output_token_ids]
        if history[-2:] == history[-1:] * 2:
            logits[history[-1]] -= 5
        return logits


def toy_engine(
    *,
    blocks=64,
    block_size=4,
    max_tokens=64,
    max_seqs=8,
    drafts=0,
    overlap=False,
    mean=True,
    slots=2,
    states=0,
    windows=(),
    stages=1,
    **flags,
):
    options = EngineOptions(block_size=block_size, **flags)
    max_len = blocks * block_size
    limits = StepLimits(max_tokens, min(max_seqs, max_tokens), max_len, block_size, drafts)
    model = ToyModel(blocks, block_size, max_tokens, states > 0, windows)
    runner = ModelRunner(
        model, KERNELS, Overlapping() if overlap else Device(), LastOfStages(stages), limits, eager=False
    )
    runner.num_states = states
    input_processor = InputProcessor(
        vocab_size=VOCAB + 1,
        max_model_len=max_len,
        eos_token_ids=frozenset([EOS]),
        adapters=AdapterRegistry(ToyAdapter(name, name) for name in ADAPTERS),
        pooling=PoolingConfig("mean" if mean else "last", normalize=False),
        tasks=frozenset({"generate", "pool"}),
        sampling=SamplingSetup(None, {"NoThreeAlike": NoThreeAlike}),
    )
    worker = ModelWorker(runner, torch.float32, blocks, max_len, lora=LoraCapacity(slots))
    engine = assemble_engine(options, worker, input_processor)
    if engine.speculator:
        engine.speculator.throttle = None  # it goes by the clock
    return engine


def oracle(request, max_model_len, mean=True):
    """One request, one token at a time, with no cache."""
    params, prompt, output = request.params, request.prompt, list(request.output)
    adapter = ADAPTERS.index(request.adapter) if request.adapter else -1
    result = {"tokens": [], "logprobs": [], "prompt_logprobs": [], "embedding": None}

    def logprob(context, token):
        return float(torch.from_numpy(toy_logits(context, adapter)).log_softmax(-1)[token])

    if POISON in prompt:
        return {"end": "error"}
    if request.task == "pool":
        states = [toy_logits(prompt[:stop], adapter).astype(float) for stop in range(1, len(prompt) + 1)]
        return result | {"embedding": (sum(states) / len(states) if mean else states[-1]).tolist(), "end": "stop"}
    if params.prompt_logprobs is not None:
        result["prompt_logprobs"] = [logprob(prompt[:at], prompt[at]) for at in range(1, len(prompt))]
    stops = {*params.stop_token_ids, *(() if params.ignore_eos else [EOS])}
    while len(output) < params.max_tokens and len(prompt) + len(output) < max_model_len:
        logits = _edited_logits(request, output, adapter, stops)
        token = -1 if logits is None else _draw(logits, params, len(prompt) + len(output))
        if token < 0:
            return result | {"end": "error"}
        result["tokens"].append(token)
        if params.logprobs is not None:
            result["logprobs"].append(logprob(prompt + output, token))
        output.append(token)
        if token in stops:
            return result | {"end": "stop"}
    return result | {"end": "length"}


def _edited_logits(request, output, adapter, stops):
    params, f32 = request.params, np.float32
    logits = toy_logits(request.prompt + output, adapter)
    for token, bias in params.logit_bias.items():
        logits[token] += f32(bias)
    for token in {*request.prompt, *output}:
        penalty = f32(params.repetition_penalty)
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        count = f32(output.count(token))
        logits[token] += -count * f32(params.frequency_penalty) - min(count, f32(1)) * f32(params.presence_penalty)
    if (arguments := params.logits_processors.get("NoThreeAlike")) is not None:
        if "fail_at" in arguments and output[-2:] == [2, 3]:
            return None
        logits = NoThreeAlike()(request.prompt, output, logits)
    for word in params.bad_words:
        if len(word) == 1 or tuple(output[1 - len(word) :]) == word[:-1]:
            logits[word[-1]] = -np.inf
    if len(output) < params.min_tokens:
        logits[list(stops)] = -np.inf
    return logits


def _draw(logits, params, position):
    """The sampler as its documentation defines it, in plain Python."""
    logits = logits.tolist()
    best = max(logits)
    if not math.isfinite(best):
        return -1
    if params.temperature == 0:
        return logits.index(best)
    ranked = sorted((((logit - best) / params.temperature, token) for token, logit in enumerate(logits)), reverse=True)
    ranked = ranked[: params.top_k or None]
    total, kept = sum(math.exp(score) for score, _ in ranked), []
    for score, token in ranked:
        if params.top_p < 1 and sum(math.exp(each) for each, _ in kept) >= params.top_p * total:
            break
        if math.exp(score) >= params.min_p:
            kept.append((score, token))
    key = _splitmix64(_splitmix64(params.seed % 2**64) + position)
    return max(kept, key=lambda each: each[0] + _gumbel(key, each[1]))[1]


def _splitmix64(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


def _gumbel(key, token):
    def murmur(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ x >> shift) * factor % 2**32
        return x ^ x >> 16

    high, low = divmod(key, 2**32)
    bits = murmur((murmur(token ^ low) + high) % 2**32)
    return -math.log(-math.log(((bits >> 9) + 0.5) / 2**23))
