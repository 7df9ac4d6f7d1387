"""What speculation gains or costs: `python -m benchmarks.drafting [--draft MODEL | --ngram] [--seconds N]`.

Without --draft, it makes a Q4_0 file of SmolLM2-135M. Servers with and without drafts take turns at a case's requests.
The short run is the first turn of each, and the long run is all of them, so a rare costly step counts in full.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.features import COPYING, PASSAGE, rate
from tests.support.gguf_files import gguf_checkpoint
from tests.support.processes import Server, serve
from tokenwire._common.checkpoint import locate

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


# The first meets a throttle that knows nothing yet.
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
        flags = ["--num-speculative-tokens", "5"]
        if not args.ngram:
            flags = ["--speculative-model", args.draft or str(small_model_in_4_bits(Path(folder)))]
        with serve(model) as plain, serve(model, *flags) as drafting:
            for server in (plain, drafting):  # one token each, which teaches the throttle nothing about drafts
                rate(server, CHAT, together=True, max_tokens=1)
            for case in NGRAM_CASES if args.ngram else MODEL_CASES:
                if args.only in case.name:
                    _compare(case, plain, drafting, args.seconds)


def _compare(case: Case, plain: Server, drafting: Server, seconds: float) -> None:
    def counts() -> list[float]:
        return [drafting.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]

    per_token: dict[Server, list[float]] = {plain: [], drafting: []}  # seconds, in each turn
    before, deadline, turn = counts(), time.perf_counter() + seconds, 0
    while turn < 2 or time.perf_counter() < deadline:
        settings = {"temperature": case.temperature, "max_tokens": case.max_tokens, "cache_salt": f"{case.name} {turn}"}
        for server in (plain, drafting) if turn % 2 else (drafting, plain):
            per_token[server].append(1 / rate(server, case.prompts, together=case.together, seed=turn, **settings))
        turn += 1
    ratios = [without / with_it for without, with_it in zip(*per_token.values(), strict=True)]
    drafted, accepted = (now - then for now, then in zip(counts(), before, strict=True))
    print(
        f"{case.name}: short {ratios[0]:.2f}x, long {sum(per_token[plain]) / sum(per_token[drafting]):.2f}x "
        f"({turn} turns from {min(ratios):.2f}x to {max(ratios):.2f}x, {turn / sum(per_token[plain]):.0f} tokens/s "
        f"without drafts, {accepted:.0f} of {drafted:.0f} drafts right)",
        flush=True,
    )


def small_model_in_4_bits(folder: Path) -> Path:
    source, gguf = locate(SMALL, weights=True), folder / "draft.gguf"
    gguf_checkpoint(gguf, source, "Q4_0")  # type: ignore[no-untyped-call]
    return gguf


if __name__ == "__main__":
    main()
