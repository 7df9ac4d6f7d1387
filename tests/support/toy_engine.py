"""The real engine around a toy model, and a sequential oracle that shares none of the engine's code.

The toy stores token ids where a real model stores keys and values, and reads them back through the
block table. Its logits hash the whole context, so one wrong slot changes every later logprob.
"""

import types
import zlib

import numpy as np
import torch

from tokenwire_backend.build import Rank, assemble_engine
from tokenwire_backend.device import Device
from tokenwire_backend.intake import Intake
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.models import Pooling
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import Group
from tokenwire_backend.runner import Capacity, Runner
from tokenwire_backend.sampling.draws import noise_keys
from tokenwire_kernels.ops import SamplingTensors
from tokenwire_kernels.reference import ReferenceKernels

VOCAB = 12
EOS = 0
POISON = VOCAB  # a context that holds this id gives NaN; the model can read it but never writes it
ADAPTERS = ("red", "blue")
KERNELS = ReferenceKernels(torch.device("cpu"))


def toy_logits(context, adapter=-1):
    if POISON in context:
        return np.full(VOCAB + 1, np.nan, dtype=np.float32)
    logits = np.random.default_rng(zlib.crc32(bytes([*context, adapter + 1]))).normal(size=VOCAB + 1)
    logits[1 + context[-1] % 5] += 3  # a habit, so that drafts are often right
    logits[POISON] = -50
    return logits.astype(np.float32)


class ToyDecoder:
    spec = types.SimpleNamespace(vocab_size=VOCAB + 1)
    heads = ()

    def __init__(self, num_blocks, block_size, max_tokens):
        self.hidden = torch.zeros(max_tokens, VOCAB + 1)
        self.cache = np.full((num_blocks, block_size, 2), 99)
        self.tokens_computed = 0

    def forward(self, batch, caches):
        starts, positions = batch.query_starts.numpy(), batch.positions.numpy()
        slots = batch.slots.numpy()
        assert len(set(slots)) == len(slots)
        self.cache.reshape(-1, 2)[slots] = np.stack([batch.token_ids.numpy(), batch.adapters.numpy()], axis=1)
        self.tokens_computed += len(slots)
        for index, row in enumerate(batch.output_rows.tolist()):
            sequence = np.searchsorted(starts, row, side="right") - 1
            assert positions[starts[sequence + 1] - 1] + 1 == batch.context_lens[sequence]
            blocks = batch.block_table[batch.table_rows[sequence]].numpy()
            context = self.cache[blocks].reshape(-1, 2)[: positions[row] + 1]
            [adapter] = set(context[:, 1])
            self.hidden[index] = torch.from_numpy(toy_logits(context[:, 0].tolist(), adapter))

    def logits(self, out, hidden):
        out.copy_(hidden)


class Overlapping(Device):
    asynchronous = True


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


def toy_engine(*, blocks=64, block_size=4, max_tokens=64, max_seqs=8, drafts=0, overlap=False, mean=True, **flags):
    options = EngineOptions(block_size=block_size, **flags)
    max_len = blocks * block_size
    capacity = Capacity(max_tokens, min(max_seqs, max_tokens), max_len, block_size, drafts)
    decoder = ToyDecoder(blocks, block_size, max_tokens)
    runner = Runner(decoder, KERNELS, Overlapping() if overlap else Device(), Group(), capacity, eager=False)
    intake = Intake(
        vocab_size=VOCAB + 1,
        max_model_len=max_len,
        eos_token_ids=frozenset([EOS]),
        adapters=ADAPTERS,
        pooling=Pooling("mean" if mean else "last", normalize=False),
        can_generate=True,
        grammars=None,
        custom={"NoThreeAlike": NoThreeAlike},
    )
    return assemble_engine(options, Rank(runner, torch.float32, blocks, max_len, []), intake)


def oracle(request, max_model_len, mean=True):
    """One request, one token at a time, with no cache."""
    params, prompt, output = request.params, request.prompt, list(request.output)
    adapter = ADAPTERS.index(request.adapter) if request.adapter else -1
    result = {"tokens": [], "logprobs": [], "prompt_logprobs": [], "embedding": None}

    def logprob(context, token):
        return float(torch.from_numpy(toy_logits(context, adapter)).log_softmax(-1)[token])

    if POISON in prompt:
        return {"end": "error"}
    if request.embed:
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
    keys = torch.from_numpy(noise_keys(np.array([params.seed]), np.array([position])))
    temperature, top_p, min_p = (torch.tensor([float(x)]) for x in (params.temperature, params.top_p, params.min_p))
    draws = SamplingTensors(temperature, torch.tensor([params.top_k], dtype=torch.int32), top_p, min_p, keys)
    return int(KERNELS.sample(torch.from_numpy(logits)[None], draws))
