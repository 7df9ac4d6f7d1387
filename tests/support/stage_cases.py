"""The program of each rank in tests/models/test_stages.py. The ranks join once, and serve each case in a folder."""

import contextlib
import dataclasses
import pickle
import sys
from pathlib import Path
from unittest import mock

from tests.support.engines import advance, assert_idle, request, submit
from tests.support.interpreter import patch_once_per_launch
from tests.support.matrix import FEATURES, PROMPT
from tests.support.stand_in import StandIn
from tokenwire_backend import build
from tokenwire_backend.parallel import join_group
from tokenwire_backend.runtime import weight_update
from tokenwire_backend.runtime.kernel_choice import KernelChoice


class Gpu(StandIn):
    kind = "cuda"


class _CaseEnded(Exception):
    pass


def traffic(options):
    """Requests that share prefixes, need several chunks, repeat themselves, and together overflow the cache."""
    adapter = "tuned" if options.lora_modules else ""
    common = {"temperature": 1.0, "ignore_eos": True, "logprobs": 2}
    names = ["greedy", "prompt_logprobs", "embedding", "regex", "frequency_penalty", "logit_bias"]
    asks = [
        request(id, PROMPT[: 37 - 3 * id], 14, **common | FEATURES[name], seed=id, adapter=adapter * (id % 2))
        for id, name in enumerate(names)
    ]
    asks += [request(id, [60 + id] * 9, 40, logit_bias={60 + id: 100}, logprobs=1, priority=-1) for id in (6, 7)]
    return [*asks, request(8, PROMPT, 6, **common, seed=8, priority=1)]


def serve_case(options, new_weights=None, on_gpu=False):
    backend = build.build_backend(options, Gpu() if on_gpu else None)
    engine, runner = backend.engine, backend.worker.runner
    if new_weights:
        runner.on_every_rank(weight_update.start_staging, new_weights, options)
        assert runner.on_every_rank(weight_update.finish_staging)
        runner.on_every_rank(weight_update.apply_staged)
    asks = traffic(options)
    if on_gpu:  # Triton's interpreter is slow
        asks = [request(id, PROMPT[:length], 3, logprobs=0, ignore_eos=True) for id, length in enumerate((2, 11))]
    submit(engine, *asks)
    results, deepest, replays = {}, 0, runner.replays
    while engine.busy:
        advance(engine, results, steps=1)
        deepest = max(deepest, len(runner._started))
        parts = [bytes([rank]) for rank in range(runner.group.size)]
        if engine.stats.steps % 7 == 0:
            assert runner.on_every_rank(_echo, b"all") == [b"all"] * len(parts)
        if engine.stats.steps % 7 == 4:
            assert runner.scatter(parts, _echo) == parts
    assert_idle(engine)
    shares = [pickle.loads(part) for part in runner.on_every_rank(_share, replays)]
    facts = {"digest": backend.digest, "fingerprint": backend.worker.fingerprint, "deepest": deepest}
    runner.group.send_to_followers((_end_case,))
    return {"results": results, "shares": shares, **facts, **dataclasses.asdict(engine.stats)}


def _echo(runner, part):
    return runner.group.gather_to_driver(part)


def _share(runner, earlier_replays):
    model = runner.model
    share = {
        "modules": {part.module for spec in model.store.layouts for part in spec.slices},
        "experts": {spec.held for spec in model.store.layouts if spec.experts and not spec.head_stride},
        "windows": runner.windows,
        "num_states": runner.num_states,
        "graphs": len(runner.graphs),
        "replays": runner.replays - earlier_replays,
    }
    return runner.group.gather_to_driver(pickle.dumps(share))


def _end_case(runner):
    raise _CaseEnded


def main(folder):
    cases, results = pickle.loads((folder / "cases.pickle").read_bytes()), {}
    group = join_group(next(iter(cases.values()))["options"], "cpu")
    patch_once_per_launch()
    for name, case in cases.items():
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(build, "join_group", lambda *_: group))
            if case.get("on_gpu"):
                stack.enter_context(mock.patch.object(build, "open_device", lambda *_: Gpu()))
                stack.enter_context(mock.patch.object(KernelChoice, "check_ops", _capturable))
            if group.rank == 0:
                results[name] = serve_case(**case)
            else:
                with contextlib.suppress(_CaseEnded):
                    build.run_follower(case["options"])
    if group.rank == 0:
        (folder / "results.pickle").write_bytes(pickle.dumps(results))
        group.close()
    else:
        group.receive_from_driver()


def _capturable(choice, *_):
    choice.capturable = True


if __name__ == "__main__":
    main(Path(sys.argv[1]))
