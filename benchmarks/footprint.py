"""Start-up time, memory, idle CPU, and throughput beside a busy process, for `tokenwire serve`.

python -m benchmarks.footprint [--model MODEL]
"""

import argparse
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.features import rate
from tests.support.processes import Server, serve

_random = random.Random(0)


def load(server: Server, clients: int, tokens_in: int, tokens_out: int) -> float:
    prompts = [_random.choices(range(1000, 30000), k=tokens_in) for _ in range(clients)]
    return rate(server, prompts, together=True, temperature=0, max_tokens=tokens_out)


def beside_a_busy_process(server: Server, *shape: int) -> float:
    alone = load(server, *shape)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return load(server, *shape) / alone
        finally:
            neighbour.kill()


def peak_mib(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    started = time.perf_counter()
    with serve(model) as server:
        print(f"ready after {time.perf_counter() - started:.1f} s", flush=True)
        frontend = psutil.Process(server.process.pid)
        processes = [frontend, *frontend.children(recursive=True)]
        for name, shape in (("one stream", (1, 32, 128)), ("16 streams", (16, 128, 64))):
            share = statistics.median(beside_a_busy_process(server, *shape) for _ in range(3))
            print(f"{name} beside a busy process: {share:.0%} of the undisturbed throughput", flush=True)
        for _ in range(4):  # more than fills the cache
            load(server, 4, 1024, 1)
        peaks = [peak_mib(process) for process in processes]
        print(f"peak memory: {sum(peaks):.0f} MiB, of which the frontend has {peaks[0]:.0f} MiB")
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(20)
        print(f"idle: {(sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 20:.2%} of a core")


if __name__ == "__main__":
    main()
