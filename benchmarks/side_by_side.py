"""Serves one model with tokenwire and with a peer, and sends both the same requests through `tokenwire bench`.

    python -m benchmarks.side_by_side --llama-server PATH --gguf FILE [WORKLOAD ...]
    python -m benchmarks.side_by_side --other-tokenwire COMMAND [WORKLOAD ...]

It prints the rows of the first table in docs/performance.md. Run it with nothing else busy.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from tests.support.processes import free_port, wait_until

TOKENWIRE = [sys.executable, "-m", "tokenwire"]


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    input_len: int
    output_len: int
    prefix_len: int = 0

    @property
    def counted(self) -> str:
        """A reply of one token measures the prefill."""
        return "prompt_tokens" if self.output_len == 1 else "output_tokens"

    def totals(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.requests * (self.prefix_len + self.input_len),
            "output_tokens": self.requests * self.output_len,
        }


WORKLOADS = {
    "single": Workload(clients=1, requests=3, input_len=32, output_len=128),
    "batch": Workload(clients=16, requests=32, input_len=128, output_len=64),
    "prefill": Workload(clients=1, requests=4, input_len=1024, output_len=1),
    "prefix": Workload(clients=8, requests=16, input_len=32, output_len=32, prefix_len=768),
    "long": Workload(clients=1, requests=1, input_len=6144, output_len=128),
    "smoke": Workload(clients=2, requests=2, input_len=16, output_len=4),
}
DEFAULT_WORKLOADS = ["single", "batch", "prefill", "prefix"]


def tokenwire_command(program: Sequence[str], args: argparse.Namespace) -> list[str]:
    quantization = ["--quantization", args.quantization] if args.quantization else []
    return [*program, "serve", args.model, "--grpc-port", "0", *quantization]


def llama_command(program: str, gguf: str) -> list[str]:
    """A slot for each client, one cache that they share, flash attention, and a thread for each core."""
    cores = len(psutil.Process().cpu_affinity())
    return [program, "--model", gguf, *f"-np 16 -c 16384 -t {cores} -fa on -kvu".split()]


@contextmanager
def serving(command: Sequence[str]) -> Iterator[str]:
    """Yields the server's URL once it is healthy."""
    port = free_port()
    url, words = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_healthy(url), timeout=1800)
            if server.poll() is not None:
                sys.exit(f"{shlex.join(words)} ended:\n{Path(log.name).read_text(errors='replace')[-3000:]}")
            yield url
        finally:
            server.terminate()


def is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def tokens_per_second(url: str, workload: Workload, seed: int) -> float:
    flags = {
        "url": url,
        "max-concurrency": workload.clients,
        "num-prompts": workload.requests,
        "input-len": workload.input_len,
        "prefix-len": workload.prefix_len,
        "output-len": workload.output_len,
        "num-warmups": 0,  # a warm-up would compute the shared prefix outside the timing
        "seed": seed,
        "output": "-",
    }
    words = [*TOKENWIRE, "bench", *(f"--{name}={value}" for name, value in flags.items())]
    bench = subprocess.run(words, capture_output=True, text=True)
    if bench.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{bench.stderr}")
    [run] = json.loads(bench.stdout)["runs"]
    if (done := {name: run[name] for name in workload.totals()}) != workload.totals():
        sys.exit(f"{url} reports {done} for a workload of {workload.totals()}, so the rates cannot be compared")
    return float(run[f"{workload.counted}_per_s"])


def measure(urls: dict[str, str], name: str, pairs: int) -> dict[str, list[float]]:
    """Each server's rates. The order flips after each pair, so that a machine's drift favours neither side."""
    rates: dict[str, list[float]] = {server: [] for server in urls}
    order = list(urls)
    for pair in range(pairs):
        seed = len(WORKLOADS) * (pair + 1) + list(WORKLOADS).index(name)  # new prompts, which no cache holds
        for server in order:
            rates[server].append(tokens_per_second(urls[server], WORKLOADS[name], seed))
        order.reverse()
        print(f"{name}, pair {pair + 1}:", {server: each[-1] for server, each in rates.items()}, file=sys.stderr)
    return rates


def table_row(name: str, rates: dict[str, list[float]], args: argparse.Namespace) -> dict[str, str]:
    ours, *peers = rates.values()
    theirs = max(peers, key=median)
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return {
        "Workload": name,
        "tokenwire": f"{median(ours):.4g}",
        "llama.cpp" if args.llama_server else "The other": f"{median(theirs):.4g}",
        "Ratio": f"**{median(ratios):.2f}x**",
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS, help=f"any of {', '.join(WORKLOADS)}")
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--llama-server", metavar="PATH", help="llama.cpp's server")
    peer.add_argument("--other-tokenwire", metavar="COMMAND", help="another release's `tokenwire`")
    parser.add_argument(
        "--gguf", action="append", metavar="FILE", help="the same weights; of several files, the fastest counts"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8"], help="for each tokenwire")
    parser.add_argument("--pairs", type=int, default=6)
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf need each other")
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}: choose from {', '.join(WORKLOADS)}")
    if args.pairs < 1:
        parser.error("--pairs must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    commands = {"tokenwire": tokenwire_command(TOKENWIRE, args)}
    if args.llama_server:
        commands |= {gguf: llama_command(args.llama_server, gguf) for gguf in args.gguf}
    else:
        commands["other"] = tokenwire_command(shlex.split(args.other_tokenwire), args)
    with ExitStack() as stack:
        urls = {server: stack.enter_context(serving(command)) for server, command in commands.items()}
        for url in urls.values():
            tokens_per_second(url, WORKLOADS["smoke"], seed=0)
        rows = [table_row(name, measure(urls, name, args.pairs), args) for name in dict.fromkeys(args.workloads)]
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
