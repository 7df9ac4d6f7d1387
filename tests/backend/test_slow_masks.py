"""Masks that are computed on workers. Time is replaced by a clock that the tests move."""

import dataclasses
import itertools
import types
from concurrent.futures import Future

import pytest

from tests.support import matrix
from tests.support.engines import advance, assert_idle, request, run, submit
from tokenwire_backend.build import build_backend
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.sampling import grammar

GUIDED = request(0, matrix.PROMPT, matrix.LENGTH, 1.0, seed=7, logprobs=3, **matrix.FEATURES["json_schema"])


class HeldWorkers:
    """Runs a job only when it is told to."""

    def __init__(self):
        self.jobs, self.submitted = [], 0

    def submit(self, work):
        self.jobs.append((work, future := Future()))
        self.submitted += 1
        return future

    def run_all(self):
        while self.jobs:
            work, future = self.jobs.pop(0)
            future.set_result(work())


@pytest.fixture(scope="module")
def options(tiny):
    sizes = {"block_size": 8, "max_model_len": 96, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    return EngineOptions(tiny, kernels="cpu", threads=1, num_speculative_tokens=3, **sizes)


@pytest.fixture(scope="module")
def backend(options):
    return build_backend(options)


@pytest.fixture
def engine(backend, options):
    return matrix._engine(backend, options, matrix.Mode())


@pytest.fixture
def masks_take(monkeypatch):
    """Each reading of the clock is the next of these many seconds after the last."""

    def masks_take(*seconds):
        clock = itertools.accumulate(itertools.cycle(seconds))
        monkeypatch.setattr(grammar, "time", types.SimpleNamespace(thread_time=lambda: next(clock)))

    masks_take(0)
    return masks_take


@pytest.fixture
def workers(backend, monkeypatch):
    monkeypatch.setattr(backend.engine.input_processor.sampling.grammars, "mask_workers", held := HeldWorkers())
    return held


def test_quick_masks_use_no_worker(engine, workers, masks_take):
    [result] = run(engine, GUIDED)
    assert workers.submitted == 0 and engine.stats.steps == len(result.tokens)


@pytest.mark.parametrize(
    "name", ["multi_step", "speculation", "preemption", "overlap", "overlapped_speculation", "all", "all_overlapped"]
)
@pytest.mark.parametrize("seconds", [(0.5,), (0.027, *[0] * 12)], ids=["always", "now and then"])
def test_where_masks_are_computed_changes_nothing(backend, options, engine, masks_take, name, seconds):
    [alone] = run(engine, GUIDED)
    masks_take(*seconds)
    mode = dataclasses.replace(matrix.MODES[name], resumes=False)
    assert matrix._cell(matrix._engine(backend, options, mode, alone), mode, GUIDED, alone)[0] == alone


def test_others_step_while_a_mask_is_held_and_a_cancel_ends_its_work(engine, workers, masks_take):
    masks_take(0.5)
    choices = [dataclasses.replace(GUIDED, id=id) for id in range(3)]
    for sequence in engine.input_processor.prepare_choices(choices):
        engine.add(sequence)
    submit(engine, request(9, [5, 6], 20, ignore_eos=True))
    results = advance(engine, {}, steps=21)
    assert list(results) == [9] and len(results[9].tokens) == 20 and workers.submitted == 1

    workers.run_all()
    assert len(advance(engine, {}, steps=1)[0].tokens) == 1
    for each in choices:
        engine.abort(each.id)
    workers.run_all()
    assert workers.submitted == 2
    assert_idle(engine)


def test_a_mask_that_takes_too_long_ends_only_its_sequence(engine, masks_take):
    masks_take(2)
    slow, other = run(engine, GUIDED, request(9, [5, 6], 20, ignore_eos=True))
    assert "took more than 1 s" in slow.error and len(other.tokens) == 20


def test_a_long_resumed_output_is_replayed_on_a_worker(engine, masks_take):
    ask = request(0, [5, 6], 60, 1.0, seed=1, **matrix.grammar("regex", "[0-9]{200}"))
    [whole] = run(engine, ask)
    assert run(engine, dataclasses.replace(ask, output=whole.tokens[:40]))[0].tokens == whole.tokens[40:]
