"""How much quantization raises perplexity: `python -m benchmarks.perplexity [MODEL [QUANTIZED ...]]`.

Each QUANTIZED is a quantized copy of MODEL, or int8 or fp8 to quantize MODEL as it loads. Each is scored in fp32
arithmetic, and then in this processor's fastest.

The text is Python's own reference manual (`pydoc_data.topics`), so it differs a little between Python
versions. Windows are spread evenly over it and scored from an empty context, on the CPU kernels.
"""

import argparse
import math
import platform
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch import Tensor

from tokenwire._common.checkpoint import locate, read_model_files
from tokenwire_backend.models import build_model, load_weights, read_config
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.weights.formats.base import APPLIED_AT_LOAD
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.cpu.choice import choose_kernels
from tokenwire_kernels.cpu.threads import usable_cores
from tokenwire_kernels.ops import Kernels, TokenBatch

_BLOCK = 16


def manual_windows(folder: Path, count: int, length: int) -> list[list[int]]:
    # Topics repeat each other's paragraphs, and a model copies a repeat almost for free.
    paragraphs = dict.fromkeys(each for _, text in sorted(topics.items()) for each in text.split("\n\n"))
    tokenizer = Tokenizer.from_str(read_model_files(folder).tokenizer_json)
    tokens: list[int] = tokenizer.encode("\n\n".join(paragraphs), add_special_tokens=False).ids
    stride = max(len(tokens) // count, length)
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, stride)][:count]


def perplexity(
    folder: Path,
    kernels: Kernels,
    windows: Sequence[Sequence[int]],
    quantization: str | None = None,
    dtype: torch.dtype | None = None,
) -> float:
    config, length = read_config(folder), len(windows[0])
    model, dtype = build_model(config), dtype or config.dtype
    load_weights(
        model,
        folder,
        kernels,
        TensorParallelGroup(),
        dtype=dtype,
        quantization=quantization,
        max_tokens=length,
        max_model_len=length,
    )
    caches = model.new_caches(-(-length // _BLOCK), _BLOCK, dtype)
    logits, losses = torch.empty(length - 1, config.vocab_size), []
    for window in windows:
        model.run(_prefill(window[:-1]), caches)
        model.compute_logits(logits, model.hidden[: length - 1])
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:])).item())
    return math.exp(sum(losses) / len(losses))


def _prefill(tokens: Sequence[int]) -> TokenBatch:
    def ints(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    count = len(tokens)
    return TokenBatch(
        token_ids=ints(tokens),
        positions=ints(range(count)),
        slots=ints(range(count)),
        adapters=ints([-1] * count),
        query_starts=ints([0, count]),
        context_lens=ints([count]),
        table_rows=ints([0]),
        block_table=ints(range(-(-count // _BLOCK)))[None],
        output_rows=ints(range(count)),
        max_query_len=count,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("quantized", nargs="*", default=["int8", "fp8"])
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="by default the checkpoint's")
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    folder = locate(args.model, weights=True)
    windows, kernels = manual_windows(folder, args.windows, args.length), CpuKernels(args.threads)
    print(
        f"{args.model}: {len(windows)} windows of {args.length} tokens of Python {platform.python_version()}'s manual"
    )
    fastest, dtype = choose_kernels(args.threads, False, print) or kernels, args.dtype and getattr(torch, args.dtype)
    print(f"The fastest arithmetic has the units {fastest.arithmetic.units}")
    full = 0.0
    for name in ["", *args.quantized]:
        copy, method = (folder, name or None) if name in ("", *APPLIED_AT_LOAD) else (locate(name, weights=True), None)
        exact, fast = (perplexity(copy, each, windows, method, dtype) for each in (kernels, fastest))
        full = full or exact
        print(f"{name or 'as it is'} {exact:.3f}: {exact / full - 1:+.2%}", end="; ")
        print(f"fastest {fast:.3f}: {fast / exact - 1:+.2%} more", flush=True)


if __name__ == "__main__":
    main()
