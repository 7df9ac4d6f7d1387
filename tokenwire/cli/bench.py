"""`tokenwire bench`. Exit code: 0 if every request succeeded, 1 if some failed, 2 if nothing could be measured."""

import argparse
import asyncio
import dataclasses
import importlib.util
import itertools
import json
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tokenwire import __version__
from tokenwire._common.flags import add_flags, read_flags
from tokenwire._common.terminal import printable
from tokenwire.batch.dataset import open_dataset
from tokenwire.batch.options import RowOptions
from tokenwire.batch.rows import Rows
from tokenwire.batch.summary import count_of, say
from tokenwire.bench import prompts, report
from tokenwire.bench.load import RunResult, run_load
from tokenwire.bench.options import BenchOptions, LoadPattern
from tokenwire.bench.targets import BenchTarget, grpc_target, openai_target
from tokenwire.bench.trace import Trace
from tokenwire.bench.trace_file import read_trace
from tokenwire.cli.batch import translate
from tokenwire.client._flags import ConnectionOptions, SamplingOptions
from tokenwire.errors import SetupError
from tokenwire.v1 import inference_pb2 as pb

_WARMUP_TOKENS = 16  # in and out, before a trace


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, BenchOptions)
    add_flags(parser, ConnectionOptions)
    add_flags(parser, SamplingOptions, skip=["max_tokens"])


def run(args: argparse.Namespace) -> int:
    options, connection = read_flags(args, BenchOptions), read_flags(args, ConnectionOptions)
    if args.url and args.server:
        raise SetupError("give --server for our gRPC API or --url for an OpenAI-style one, not both")
    options.check()
    _check_outputs(options)
    # ignore_eos gives synthetic replies one length. It is never sent as false, which some servers would refuse.
    keywords = {"temperature": 0, "ignore_eos": not options.dataset, **read_flags(args, SamplingOptions).keywords()}
    keywords = {name: value for name, value in keywords.items() if name != "ignore_eos" or value}
    if not options.trace:
        keywords["max_tokens"] = options.max_tokens
    seed = random.getrandbits(32) if options.seed is None else options.seed
    try:
        url = None if args.server else options.url
        trace = _read_trace(options)
        about, runs = asyncio.run(_measure(options, url, connection, keywords, seed, trace))
    except SetupError as error:
        raise SetupError(printable(str(error))) from None

    results: dict[str, Any] = {
        "tokenwire": __version__,
        "target": about,
        "workload": {**_workload(options, trace), "seed": seed, "sampling": keywords},
        "runs": [report.figures(each) for each in runs],
    }
    _save(options, results, runs)
    return int(any(result["failed"] for result in results["runs"]))


def _read_trace(options: BenchOptions) -> Trace | None:
    if not options.trace:
        return None
    rows = read_trace(options.trace, options.num_prompts)
    if len(rows) < (options.num_prompts or 0):
        say(f"{options.trace} has only {count_of(len(rows), 'request')}.")
    time_scale = 1.0 if options.time_scale is None else options.time_scale
    return Trace(rows, time_scale, options.length_scale or 1.0, options.output_len)


def _workload(options: BenchOptions, trace: Trace | None) -> dict[str, Any]:
    workload = {"dataset": options.dataset, "num_prompts": options.requests_per_run, "num_warmups": options.num_warmups}
    if options.dataset:
        return workload
    workload["prompt_form"] = options.prompt_form or "ids"
    if trace:
        return workload | {"trace": options.trace, **trace.summary()}
    return workload | {"input_len": options.input_len or 128, "prefix_len": options.prefix_len or 0}


async def _measure(
    options: BenchOptions,
    url: str | None,
    connection: ConnectionOptions,
    keywords: dict[str, Any],
    seed: int,
    trace: Trace | None,
) -> tuple[dict[str, Any], list[RunResult]]:
    loads, model = options.loads(), options.request_model
    async with openai_target(url, connection, model) if url else grpc_target(connection, model) as target:
        source = _prompt_source(options, target, options.num_warmups + len(loads) * options.requests_per_run, seed)
        arrivals = random.Random(f"arrivals {seed}")

        def encode(request: pb.GenerateRequest, max_tokens: int) -> Any:
            if "chat_template_kwargs" in keywords and not request.HasField("chat"):
                raise SetupError("--chat-template-kwargs needs conversations: use --prompt-form chat")
            return target.encode(request, keywords | {"max_tokens": max_tokens})

        def take(count: int) -> list[Any]:
            max_tokens = min(options.max_tokens, _WARMUP_TOKENS) if trace else options.max_tokens
            return [encode(request, max_tokens) for request in itertools.islice(source, count)]

        def replay(trace: Trace, run: int) -> list[Any]:
            requests = prompts.from_trace(trace, options, target.ids, f"{seed} {run}")
            return list(map(encode, requests, map(trace.output_len, trace.rows)))

        if options.num_warmups:
            warm = await run_load(target, take(options.num_warmups), LoadPattern(1, None), arrivals, options.timeout)
            if all(sample.failure for sample in warm.samples) and (failure := warm.samples[0].failure):
                hint = "Other servers may need --prompt-form text, --no-ignore-eos or --model. " if url else ""
                raise SetupError(f"the warm-up failed with {failure.kind}: {failure}\n{hint}--num-warmups 0 skips it.")
        screen = sys.stderr if options.output == "-" else sys.stdout
        print(printable(f"{target.about['model']} at {target.about['address']}, seed {seed}"), file=screen, flush=True)
        if trace:
            print(report.trace_line(trace.summary()), file=screen, flush=True)
            if target.max_model_len and (note := trace.misfit_note(target.max_model_len)):
                say(note)
        runs: list[RunResult] = []
        for load in loads:
            requests = replay(trace, len(runs)) if trace else take(options.requests_per_run)
            times = trace.arrivals() if trace and load.follows_trace else None
            with tqdm(total=len(requests), desc=str(load), unit="req", disable=None, leave=False) as bar:
                runs.append(await run_load(target, requests, load, arrivals, options.timeout, bar.update, times))
            print(printable(report.table(runs[-1], report.figures(runs[-1]))), file=screen, flush=True)
        return target.about, runs


def _prompt_source(options: BenchOptions, target: BenchTarget, wanted: int, seed: int) -> Iterator[pb.GenerateRequest]:
    if not options.dataset:
        if options.trace:  # these only warm up, and the trace's scale may be for a small context
            options = dataclasses.replace(options, input_len=_WARMUP_TOKENS)
        return prompts.synthetic(options, target.ids, random.Random(f"prompts {seed}"))
    with open_dataset(options.dataset) as dataset:
        return prompts.from_rows(Rows(dataset, {}, translate, RowOptions()), wanted)


def _check_outputs(options: BenchOptions) -> None:
    """Refuses a bad --output or --plot before the run, so that no result is lost to it."""
    if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"--plot must end in .png, .svg or .pdf, not {options.plot!r}")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise SetupError("--plot needs matplotlib, which is an extra: pip install '.[plot]' in a checkout")
    taken = {os.path.realpath(os.path.expanduser(name)) for name in (options.dataset, options.trace) if name}
    for name in (options.output, options.plot):
        if name and name != "-":
            path = os.path.realpath(name)
            if path in taken:
                raise SetupError(f"{name} is named twice: the input, --output and --plot each need their own file")
            if os.path.isdir(path) or not os.access(name if os.path.exists(name) else os.path.dirname(path), os.W_OK):
                raise SetupError(f"cannot write {name}: name a file in a folder that exists and that you may write to")
            taken.add(path)


def _save(options: BenchOptions, results: dict[str, Any], runs: list[RunResult]) -> None:
    text = json.dumps(results, indent=2)
    try:
        if options.output == "-":
            print(text)
        elif options.output:
            Path(options.output).write_text(text + "\n")
        if options.plot:
            from tokenwire.bench.plot import draw  # matplotlib is optional

            target, workload = results["target"], results["workload"]
            if options.trace:
                source = f"{options.trace}, times x{workload['time_scale']:g}, lengths x{workload['length_scale']:g}"
            else:
                source = options.dataset or f"{workload['prefix_len'] + workload['input_len']} tokens in"
                source += f", up to {options.max_tokens} out"
            title = f"{target['model']} ({target['api']}): {source}"
            draw(runs, printable(title), Path(options.plot))
    except OSError as error:
        raise SetupError(f"cannot save the results: {error}") from None
