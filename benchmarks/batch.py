"""Measures `tokenwire batch`, from its start to its exit.

reading     Peak memory of a dry run, which reads and checks every row, at two sizes of each file format.
            Target: ten times the rows take about the same.
scale       Time and peak memory at two sizes, against a backend that costs nothing.
            Targets: time grows linearly, and memory stays under 300 MiB.
throughput  Against a real model, as a share of what the server gives when all requests are sent at once.
            Target: at least 90%.
"""

import argparse
import asyncio
import csv
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import pyarrow
from pyarrow import parquet

from tests.support.processes import fake_backend, frontend, serve
from tokenwire.client import AsyncClient

FORMATS = ["jsonl", "csv", "parquet"]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Parquet gets one row group, which is the hardest to stream. CSV gets lists as JSON."""
    table = pyarrow.Table.from_pylist(list(rows))
    if path.suffix == ".parquet":
        parquet.write_table(table, path)
        return
    with path.open("w") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(table.column_names)
            for row in table.to_pylist():
                writer.writerow(each if isinstance(each, str) else json.dumps(each) for each in row.values())
        else:
            file.writelines(json.dumps(row) + "\n" for row in table.to_pylist())


def measure(*arguments: object) -> tuple[float, float]:
    """Seconds and peak MiB of `tokenwire batch`."""
    words = [sys.executable, "-m", "tokenwire", "batch", *map(str, arguments)]
    began, peak = time.perf_counter(), 0
    with tempfile.NamedTemporaryFile() as log, psutil.Popen(words, stdout=log, stderr=log) as process:
        # The kernel's own peak for a child starts at its parent's size, which has just held every row.
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        if process.returncode:
            sys.exit(f"the run failed:\n{Path(log.name).read_text()}")
    return time.perf_counter() - began, peak / (1 << 20)


def run_batch(address: str, rows: Iterable[Any], *flags: object) -> tuple[float, float, int]:
    """Seconds, peak MiB and generated tokens."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        write_rows(source, rows)
        seconds, memory = measure(source, "--output", output, "--server", address, *flags)
        with output.open() as lines:
            return seconds, memory, sum(json.loads(line)["usage"]["completion_tokens"] for line in lines)


def conversations(count: int) -> Iterator[dict[str, Any]]:
    for index in range(count):
        turns = (("user", f"What is {index}?"), ("assistant", random.randbytes(225).hex()))  # which compresses badly
        yield {"id": f"row-{index}", "messages": [{"role": role, "content": text} for role, text in turns]}


def reading(args: argparse.Namespace) -> None:
    for suffix, size in itertools.product(args.formats, args.sizes):
        with tempfile.TemporaryDirectory() as folder:
            write_rows(source := Path(folder, f"in.{suffix}"), conversations(size))
            seconds, memory = measure(source, "--dry-run")
        print(f"{suffix:8}{size:>9,} rows: {seconds:6.1f} s, peak {memory:.0f} MiB", flush=True)


def scale(args: argparse.Namespace) -> None:
    paces = []
    with fake_backend() as backend, frontend(backend, "--disable-log-requests") as server:
        for size in args.sizes:
            seconds, memory, _ = run_batch(server.address, conversations(size), "--max-tokens", 1, "--seed", 0)
            paces.append(seconds / size)
            print(
                f"{size:>9,} rows: {seconds:6.1f} s, {1e6 * paces[-1]:5.0f} us a row, peak {memory:.0f} MiB", flush=True
            )
    print(f"Time for a row, at the last size over the first: {paces[-1] / paces[0]:.2f}")


def throughput(args: argparse.Namespace) -> None:
    chance = random.Random(0)

    def prompts(count: int) -> list[list[int]]:
        """New ones each time, or the prefix cache would help whichever came second."""
        return [chance.choices(range(1000, 30_000), k=args.input_len) for _ in range(count)]

    async def saturate(address: str, batch: list[list[int]]) -> float:
        async with AsyncClient(address) as client:
            await client.model_info()
            began = time.perf_counter()
            replies = await asyncio.gather(
                *(client.generate(each, max_tokens=args.output_len, ignore_eos=True, temperature=0) for each in batch)
            )
            return sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - began)

    shares = []
    flags = ("--max-tokens", args.output_len, "--ignore-eos", "--temperature", 0)
    with serve(args.model, "--disable-log-requests", *(["--threads", args.threads] if args.threads else [])) as server:
        asyncio.run(saturate(server.address, prompts(min(args.rows, 256))))  # touches the cache's pages
        for _ in range(args.repeats):
            limit = asyncio.run(saturate(server.address, prompts(args.rows)))
            seconds, _, tokens = run_batch(server.address, ({"prompt": each} for each in prompts(args.rows)), *flags)
            shares.append(tokens / seconds / limit)
            print(
                f"saturated {limit:.1f} tokens/s, batch {tokens / seconds:.1f} tokens/s: {shares[-1]:.1%}", flush=True
            )
    print(f"Median: {statistics.median(shares):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["reading", "scale", "throughput"], help="by default, all")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rows", type=int, default=768, help="more than batch keeps in flight")
    parser.add_argument("--input-len", type=int, default=8)
    parser.add_argument("--output-len", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    for part in (reading, scale, throughput):
        if args.part in (None, part.__name__):
            part(args)


if __name__ == "__main__":
    main()
