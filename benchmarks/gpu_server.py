"""The timing of a whole server in benchmarks/gpu.py: `tokenwire serve` on random weights, under `tokenwire bench`."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_setup import SHAPES

_LOAD = ["--num-prompts", "128", "--max-concurrency", "16", "128", "--input-len", "512", "--output-len", "64"]
_SMOKE_LOAD = ["--num-prompts", "2", "--max-concurrency", "2", "--input-len", "8", "--output-len", "2"]


def time_server(shape: str, ranks: int, smoke: bool) -> dict[str, Any]:
    from tests.support.processes import serve

    flags = ["--load-format", "dummy", "--kernels", "triton", "--tensor-parallel-size", str(ranks)]
    flags += ["--max-model-len", "2048", "--dtype", "float32" if smoke else "bfloat16"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape].settings))
        started = time.monotonic()
        with serve(folder, *flags, "--device", "cpu" if smoke else "cuda") as server:
            start_up = time.monotonic() - started
            command = [sys.executable, "-m", "tokenwire", "bench", "--server", server.address, "--output", "-"]
            done = subprocess.run([*command, *(_SMOKE_LOAD if smoke else _LOAD)], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"tokenwire bench failed: {done.stderr[-2000:]}\n{server.logs()[-2000:]}")
    print(done.stderr, end="", flush=True)
    return {"start_up_seconds": round(start_up, 1), **json.loads(done.stdout)}
