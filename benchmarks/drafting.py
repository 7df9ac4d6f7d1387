"""What a draft model gains or costs: `python -m benchmarks.drafting [--draft MODEL] [--repeats N]`.

Without --draft, it makes a Q4_0 file of SmolLM2-135M.
Each figure is the median ratio of two runs that follow each other.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.features import compare, rate
from tests.support.gguf_files import gguf_checkpoint
from tests.support.processes import serve
from tokenwire._common.checkpoint import locate

CHAT = ["Explain how vaccines work.", "Give advice to a new gardener.", "Write a story about a lighthouse."]
CODE = [
    "Write a Python function that merges two sorted lists.",
    "Write a Python class for a stack, with push, pop and peek.",
    "Write a Python function that tests whether a number is prime.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft")
    parser.add_argument("--only", default="", help="run the cases that have this in their name")
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        draft = args.draft or _small_model_in_4_bits(Path(folder))
        with serve(args.model) as plain, serve(args.model, "--speculative-model", draft) as drafting:
            cases: list[tuple[str, list[str], dict[str, Any]]] = [
                ("chat, greedy", CHAT, {"temperature": 0}),
                ("code, greedy", CODE, {"temperature": 0}),
                ("chat, temperature 1", CHAT, {"temperature": 1, "seed": 1}),
                ("code, 12 at once", CODE * 4, {"temperature": 0.7, "together": True}),
            ]
            for name, texts, settings in cases:
                prompts = [[{"role": "user", "content": text}] for text in texts]
                measure = partial(rate, prompts=prompts, max_tokens=64, **settings)
                if args.only in name:
                    compare(name, args.repeats, partial(measure, drafting), partial(measure, plain))


def _small_model_in_4_bits(folder: Path) -> Path:
    source, gguf = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True), folder / "draft.gguf"
    gguf_checkpoint(gguf, source, "Q4_0")  # type: ignore[no-untyped-call]
    return gguf


if __name__ == "__main__":
    main()
