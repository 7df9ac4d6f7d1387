"""The LLM class against the server, on one batch of prompts: `python -m benchmarks.offline [--repeats N]`."""

import argparse
import random
import time

from benchmarks.features import compare, rate
from tests.support.processes import serve
from tokenwire import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 48


def new_prompts() -> list[list[int]]:
    return [random.choices(range(1000, 40_000), k=32) for _ in range(32)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=8)
    args = parser.parse_args()
    with serve(MODEL, "--disable-log-requests") as server, LLM(MODEL) as llm:

        def offline() -> float:
            prompts, started = new_prompts(), time.perf_counter()
            llm.generate(prompts, SamplingParams(temperature=0, max_tokens=MAX_TOKENS, ignore_eos=True), use_tqdm=False)
            return len(prompts) * MAX_TOKENS / (time.perf_counter() - started)

        def served() -> float:
            return rate(server, new_prompts(), together=True, temperature=0, max_tokens=MAX_TOKENS)

        compare("LLM against the server", args.repeats, offline, served)


if __name__ == "__main__":
    main()
