"""SmolLM2-135M in each quantized format that its own library can write: `python -m benchmarks.formats FOLDER`.

It writes the checkpoints into FOLDER, for `benchmarks.perplexity` and `benchmarks.loading`.
All are rounded to the nearest code, with no calibration.
"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.support.gguf_files import gguf_checkpoint
from tests.support.quantized import auto_round_checkpoint, compressed_checkpoint
from tokenwire._common.checkpoint import locate

_GROUPS_OF_64 = {"bits": 4, "group_size": 64}  # 128 does not divide this model's width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, base = parser.parse_args().folder, locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    folder.mkdir(parents=True, exist_ok=True)
    writers: dict[str, Callable[..., object]] = {
        **{f"{kind}.gguf": partial(gguf_checkpoint, types=kind) for kind in ("Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1")},
        "gptq": partial(auto_round_checkpoint, format="auto_gptq", **_GROUPS_OF_64),
        "awq": partial(auto_round_checkpoint, format="auto_awq", sym=False, **_GROUPS_OF_64),
    }
    for name, write in writers.items():
        write(folder / name, base)
    for scheme in ("W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"):
        compressed_checkpoint(folder / scheme, base, scheme)  # type: ignore[no-untyped-call]
    for oracle in folder.glob("*.float"):
        shutil.rmtree(oracle)


if __name__ == "__main__":
    main()
