"""Shows that pipeline stages overlap: tokens a second of two stages, against one process and one step in flight."""

import argparse
import random
import statistics
import time
from dataclasses import replace

from tests.support import SMOL
from tokenwire_backend.build import build_engine
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.pipeline import PipelinedEngine, PipelineScheduler
from tokenwire_backend.engine.request import EngineRequest, SamplingParams
from tokenwire_backend.options import EngineOptions

WORKLOADS = {"64 streams": (64, 4, 24), "a 2,048-token prompt": (1, 2048, 1), "one stream": (1, 4, 48)}


def tokens_a_second(engine: Engine, requests: int, prompt_len: int, new_tokens: int) -> float:
    """Of prompts and replies together."""
    params = SamplingParams(new_tokens, temperature=0, ignore_eos=True)
    for id in range(requests):
        prompt = random.choices(range(100, engine.input_processor.vocab_size), k=prompt_len)
        engine.add(engine.input_processor.prepare(EngineRequest(id, prompt, params)))
    started = time.perf_counter()
    while engine.busy:
        engine.step()
    return requests * (prompt_len + new_tokens) / (time.perf_counter() - started)


def report(name: str, engine: Engine, runs: int) -> None:
    rates = (statistics.median(tokens_a_second(engine, *work) for _ in range(runs)) for work in WORKLOADS.values())
    print(f"| {name} | {' | '.join(f'{rate:.0f}' for rate in rates)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    options = EngineOptions(args.model, threads=1, max_num_batched_tokens=256)
    print(f"| Layout | {' | '.join(WORKLOADS)} |")
    report("One process, one thread", build_engine(options), args.runs)
    report("One process, two threads", build_engine(replace(options, threads=2)), args.runs)
    engine = build_engine(replace(options, pipeline_parallel_size=2))
    assert isinstance(engine, PipelinedEngine) and isinstance(engine.scheduler, PipelineScheduler)
    report("Two stages, one thread each", engine, args.runs)
    engine.depth = engine.scheduler.num_stages = 1
    report("The same with one step in flight", engine, args.runs)
    engine.runner.group.close()


if __name__ == "__main__":
    main()
