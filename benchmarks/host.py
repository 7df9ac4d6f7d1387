"""What the host spends on a decode step, with a model and kernels that cost nothing.

    python -m benchmarks.host

The time covers scheduling, building the inputs, the sampler's bookkeeping, committing, and writing the
step's message for the link. A GPU can go no faster than this. With drafts, every sequence gets all of them in each
step, and all are right.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tokenwire.backend.v1 import engine_pb2
from tokenwire_backend.build import assemble_engine, freeze_heap
from tokenwire_backend.cache.groups import Window
from tokenwire_backend.engine.adapter_registry import AdapterRegistry
from tokenwire_backend.engine.input_processor import InputProcessor
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.request import EngineRequest, SamplingParams
from tokenwire_backend.models import PoolingConfig
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.runtime.inputs import StepLimits
from tokenwire_backend.runtime.runner import ModelRunner
from tokenwire_backend.runtime.worker import ModelWorker
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.setup import SamplingSetup
from tokenwire_backend.server.connection import FrontendConnection
from tokenwire_kernels.ops import KVCache, SamplingTensors, TokenBatch
from tokenwire_kernels.reference import ReferenceKernels

STEPS = 320
MAX_TOKENS = 3000  # the first sequence must still run when the last of the long prompts has been read
VOCAB = 16
CASES = [  # sequences, their length, the queue's length, temperature, drafts
    (64, 128, 0, 0.0, 0),
    (256, 128, 0, 0.0, 0),
    (1024, 128, 0, 0.0, 0),
    (256, 8192, 0, 0.0, 0),
    (256, 128, 4000, 0.0, 0),
    (256, 128, 0, 1.0, 0),
    (256, 128, 0, 0.0, 3),
]


class FreeModel:
    vocab_size = VOCAB
    attention_break_even = 1e9
    cache_windows = (Window(),)
    state_bytes = 0
    is_encoder = False
    classifier = None
    hidden = torch.zeros(1024, 1)

    def run(self, batch: TokenBatch, caches: Sequence[KVCache], slots_with_copies: frozenset[int]) -> None:
        pass

    def compute_logits(self, out: Tensor, hidden: Tensor, adapter_slots: Sequence[int]) -> None:
        pass


class FreeKernels(ReferenceKernels):
    def sample(self, logits: Tensor, draws: SamplingTensors) -> Tensor:
        return torch.ones(len(logits), dtype=torch.int32)


class Overlapping(Device):
    asynchronous = True


def free_engine(sequences: int, length: int, drafts: int) -> Engine:
    limits = StepLimits(
        max_tokens=4096, max_seqs=sequences, max_len=length + MAX_TOKENS, block_size=16, max_drafts=drafts
    )
    model = cast(Any, FreeModel())
    runner = ModelRunner(
        model, FreeKernels(torch.device("cpu")), Overlapping(), TensorParallelGroup(), limits, eager=True
    )
    worker = ModelWorker(runner, torch.float32, sequences * -(-limits.max_len // 16), limits.max_len)
    sampling = SamplingSetup(GrammarCompiler("", VOCAB, []))
    input_processor = InputProcessor(
        VOCAB, limits.max_len, frozenset([0]), AdapterRegistry(), frozenset({"generate"}), PoolingConfig(), sampling
    )
    return assemble_engine(EngineOptions(), worker, input_processor)


def step_seconds(sequences: int, length: int, queued: int, temperature: float, drafts: int = 0) -> list[float]:
    engine, connection = free_engine(sequences, length, drafts), FrontendConnection()
    if engine.speculator:
        engine.speculator.throttle = None  # beside a model that costs nothing, it would hold every draft back
    for id in range(sequences + queued):
        params = SamplingParams(MAX_TOKENS, temperature=temperature, seed=id)
        engine.add(engine.input_processor.prepare(EngineRequest(id, [1] * length, params, cache_salt=str(id))))
    while len(engine.step()) < sequences:
        pass
    freeze_heap()
    times = []
    for _ in range(STEPS):
        started = time.perf_counter()
        outputs = engine.step()
        for output in outputs:
            connection.send(output.id, output)
        connection.next_message(engine_pb2.Load()).SerializeToString()
        times.append(time.perf_counter() - started)
        assert len(outputs) == sequences
    return times


def main() -> None:
    torch.set_num_threads(1)
    print("sequences  length  queue  temperature  drafts  median ms  mean ms")
    for case in CASES:
        times = step_seconds(*case)
        print("{:9} {:7} {:6} {:12} {:7}".format(*case), end="")
        print(f" {1000 * statistics.median(times):10.2f} {1000 * statistics.mean(times):8.2f}", flush=True)


if __name__ == "__main__":
    main()
