"""What speculation gains or costs: `python -m benchmarks.drafting [--draft MODEL | --ngram] [--seconds N]`.

Without --draft, it makes a Q4_0 file of SmolLM2-135M. Two engines, with and without drafts, serve the same requests.
They take turns every few steps, so that both meet the same noise from the machine, and their tokens must be equal.
Each case starts with a throttle that knows nothing. The short run is its first round of requests, and the long run is
all its rounds, so a rare costly step counts in full. Reading the prompts is part of the time.
"""

import argparse
import copy
import itertools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks.features import COPYING, PASSAGE
from tests.support.gguf_files import gguf_checkpoint
from tokenwire._common.checkpoint import locate
from tokenwire_backend.build import build_engine, freeze_heap
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.request import EngineRequest, SamplingParams
from tokenwire_backend.options import EngineOptions

_TURN_SECONDS = 0.1
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def _asked(*texts: str) -> list[Any]:
    return [[{"role": "user", "content": text}] for text in texts]


CHAT = _asked("Explain how vaccines work.", "Give advice to a new gardener.", "Write a story about a lighthouse.")
CODE = _asked(
    "Write a Python function that merges two sorted lists.",
    "Write a Python class for a stack, with push, pop and peek.",
    "Write a Python function that tests whether a number is prime.",
)


class Case(NamedTuple):
    name: str
    prompts: list[Any]
    temperature: float
    together: bool = False
    max_tokens: int = 64


MODEL_CASES = [
    Case("12 streams of code", CODE * 4, 0.7, together=True),
    Case("12 streams of chat", CHAT * 4, 1, together=True),
    Case("1 stream of short replies to long prompts", _asked(f"{PASSAGE * 3} Any thoughts?"), 1, max_tokens=16),
    Case("1 stream of chat", CHAT, 0),
    Case("1 stream of code", CODE, 0),
]
NGRAM_CASES = [
    Case("12 streams of chat", CHAT * 4, 0.7, together=True),
    Case("12 streams of code", CODE * 4, 0.7, together=True),
    Case("1 stream of chat", CHAT, 0),
    Case("1 stream that copies", COPYING, 0, max_tokens=80),
    Case("12 streams that copy", COPYING * 12, 0, together=True, max_tokens=80),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help=f"by default {LARGE}, or {SMALL} with --ngram")
    method = parser.add_mutually_exclusive_group()
    method.add_argument("--draft")
    method.add_argument("--ngram", action="store_true")
    parser.add_argument("--only", default="", help="run the cases that have this in their name")
    parser.add_argument("--seconds", type=float, default=30, help="for each case")
    args = parser.parse_args()
    model = args.model or (SMALL if args.ngram else LARGE)
    with tempfile.TemporaryDirectory() as folder:
        flags: dict[str, Any] = {"num_speculative_tokens": 5}
        if not args.ngram:
            flags = {"speculative_model": args.draft or str(small_model_in_4_bits(Path(folder)))}
        plain, drafting = (build_engine(EngineOptions(model=model, **each)) for each in ({}, flags))
        freeze_heap()
        assert drafting.speculator
        tokenizer, new_throttle = AutoTokenizer.from_pretrained(locate(model)), drafting.speculator.throttle
        for case in NGRAM_CASES if args.ngram else MODEL_CASES:
            if args.only in case.name:
                drafting.speculator.throttle = copy.deepcopy(new_throttle)
                _compare(case, [_token_ids(tokenizer, each) for each in case.prompts], plain, drafting, args.seconds)


def _token_ids(tokenizer: Any, prompt: Any) -> list[int]:
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(prompt, add_special_tokens=False))


@dataclass
class _Round:
    """One engine's work on a case's requests."""

    seconds: float = 0.0
    tokens: dict[int, list[int]] = field(default_factory=dict)

    def turns(self, engine: Engine, batches: list[list[EngineRequest]]) -> Iterator[None]:
        turn_ends = _TURN_SECONDS
        for batch in batches:
            for request in batch:
                engine.add(engine.input_processor.prepare(request))
            while engine.busy:
                began = time.perf_counter()
                outputs = engine.step()
                self.seconds += time.perf_counter() - began
                for output in outputs:
                    self.tokens.setdefault(output.id, []).extend(output.token_ids)
                while self.seconds > turn_ends:
                    turn_ends += _TURN_SECONDS
                    yield


def _compare(case: Case, prompts: list[list[int]], plain: Engine, drafting: Engine, seconds: float) -> None:
    before, deadline = copy.copy(drafting.stats), time.perf_counter() + seconds
    times: list[tuple[float, float]] = []
    while not times or time.perf_counter() < deadline:
        requests = [
            EngineRequest(
                id,
                prompt,
                SamplingParams(case.max_tokens, temperature=case.temperature, seed=id, ignore_eos=True),
                cache_salt=f"{case.name} {len(times)}",
            )
            for id, prompt in enumerate(prompts, len(times) * len(prompts))
        ]
        batches = [requests] if case.together else [[each] for each in requests]
        without, with_it = _Round(), _Round()
        for _ in itertools.zip_longest(without.turns(plain, batches), with_it.turns(drafting, batches)):
            pass
        assert with_it.tokens == without.tokens
        times.append((without.seconds, with_it.seconds))
    ratios, (plain_seconds, drafting_seconds) = [a / b for a, b in times], map(sum, zip(*times, strict=True))
    print(
        f"{case.name}: short {ratios[0]:.3f}x, long {plain_seconds / drafting_seconds:.3f}x ({len(times)} rounds from "
        f"{min(ratios):.2f}x to {max(ratios):.2f}x, of {plain_seconds / len(times):.1f} s without drafts; "
        f"{drafting.stats.accepted_tokens - before.accepted_tokens} of "
        f"{drafting.stats.draft_tokens - before.draft_tokens} drafts right)",
        flush=True,
    )


def small_model_in_4_bits(folder: Path) -> Path:
    source, gguf = locate(SMALL, weights=True), folder / "draft.gguf"
    gguf_checkpoint(gguf, source, "Q4_0")  # type: ignore[no-untyped-call]
    return gguf


if __name__ == "__main__":
    main()
