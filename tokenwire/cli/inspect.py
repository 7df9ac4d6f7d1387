"""`tokenwire inspect`: what `serve` would do with a model and flags. Exit code: 0 if it takes them, and else 2."""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokenwire._common.flags import read_flags
from tokenwire._common.terminal import printable
from tokenwire.cli import serve, vllm_flags
from tokenwire.cli.frontend import check_options
from tokenwire.cli.model_arguments import read_backend_options, recover_model
from tokenwire.cli.replicas import plan_shares
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.server.blocks.settings import blocks_can_move, check_block_flags
from tokenwire_frontend.core.served_model import check_names
from tokenwire_frontend.options import FrontendOptions

if TYPE_CHECKING:
    from tokenwire_backend.runtime.inspection import ModelReport


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", default=None, help="Print JSON")
    serve.configure(parser)


def run(args: argparse.Namespace) -> int:
    refusals: list[str] = []
    frontend, report = FrontendOptions(), None
    recover_model(args)
    with _collecting(refusals):
        vllm_flags.translate(args)
    with _collecting(refusals):
        frontend = read_flags(args, FrontendOptions)
        check_options(frontend)
    with _collecting(refusals):
        options = read_backend_options(args)
        check_block_flags(options)
        report = _inspect(options)
        blocks_can_move(options, report.kernels, is_encoder=report.is_encoder)
        names = frontend.served_model_name + ((frontend.model_name,) if frontend.model_name else ())
        check_names(names or [options.model], [module.partition("=")[0] for module in options.lora_modules])

    refusals = list(dict.fromkeys(refusals))  # both sides check the flags that they share
    notes = [note.message for note in args.notes] + (report.notes if report else [])
    if args.json:
        facts = dataclasses.asdict(report) if report else {}
        print(json.dumps({"accepted": not refusals, **facts, "notes": notes, "refusals": refusals}))
    else:
        lines = [*(_describe(report) if report else []), *(("note", each) for each in notes)]
        lines += [("refused", each) for each in refusals]
        for label, text in [*lines, ("verdict", _verdict(report, refusals))]:
            print(f"{label + ':':16}{printable(text)}")
    return 2 if refusals else 0


def _inspect(options: BackendOptions) -> "ModelReport":
    """With --data-parallel-size, the report is on one backend's share of this machine."""
    from tokenwire_backend.runtime.inspection import inspect_model
    from tokenwire_backend.runtime.sizing import require_host_memory

    obstacle = None
    try:
        options = plan_shares(options)[0].options
        require_host_memory(int(options.kv_offloading_size * 2**30), "--kv-offloading-size")
    except SetupError as error:
        obstacle = error
    report = inspect_model(options)
    if options.data_parallel_size > 1:
        report.notes.append(f"--data-parallel-size starts {options.data_parallel_size} backends, each of these sizes")
    if obstacle:
        report.fits_here = False
        report.notes.append(f"on this machine, {obstacle}")
    return report


@contextlib.contextmanager
def _collecting(refusals: list[str]) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        refusals += str(error).splitlines()


def _describe(report: "ModelReport") -> list[tuple[str, str]]:
    from tokenwire_backend.runtime.sizing import format_bytes

    each = f" on the largest of {report.ranks} ranks" if report.ranks > 1 else ""
    stored_as = report.dtype + (f" and {report.quantization}" if report.quantization else "")
    per_token, context = report.cache_bytes_per_token, report.max_model_len
    state, slots = report.state_bytes_per_sequence, report.state_slots
    states = f"{format_bytes(state)} a sequence, {format_bytes(state * slots)} for {slots} slots{each}"
    return [
        ("model", report.model),
        ("implementation", f"{report.implementation} ({report.architecture})"),
        ("weights", f"{format_bytes(report.weight_bytes)} ({report.weight_bytes} bytes) in {stored_as}{each}"),
        ("cache", f"{per_token} bytes a token, {format_bytes(per_token * context)} for one whole context{each}"),
        *([("state", states)] if state else []),
        ("context", f"{context} tokens"),
        ("device", report.device),
    ]


def _verdict(report: "ModelReport | None", refusals: list[str]) -> str:
    if refusals or report is None:
        return "no: serve would refuse this"
    if not report.fits_here:
        return "not on this machine, though serve takes this model and these flags"
    return "yes: serve would run this, if the files of its weights and tokenizer are sound"
