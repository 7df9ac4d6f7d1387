"""Runs every request feature in every engine mode, on a real model and the C kernels."""

import dataclasses
import json
import random
import types

from tests.support.engines import advance, assert_idle, request, run, submit
from tokenwire_backend.build import assemble_engine, build_backend
from tokenwire_backend.engine.request import Constraint, Grammar, ReasoningBlock, ReasoningMarker
from tokenwire_backend.engine.sequence import live_drafts
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.speculation.ngram import NgramProposer

LENGTH = 20
PROMPT = random.Random(0).choices(range(40, 280), k=37)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "minLength": 9}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}


class Tilt(LogitsProcessor):
    def __init__(self, by):
        self.by = by

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        logits[(sum(output_token_ids) + len(prompt_token_ids)) % len(logits)] += self.by
        return logits


def grammar(kind, *texts, reasoning=None):
    return {"grammar": Grammar(tuple(Constraint(kind, text) for text in texts), reasoning)}


FEATURES = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 2.5},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.5},
    "min_p": {"min_p": 0.4},
    "logit_bias": {"logit_bias": {50: 9.0, 51: 8.5}},
    "repetition_penalty": {"repetition_penalty": 0.5},
    "presence_penalty": {"presence_penalty": -2.0},
    "frequency_penalty": {"frequency_penalty": -2.0},
    "bad_words": {"logit_bias": {50: 30.0, 51: 29.0}, "bad_words": ((50, 50), (51, 50, 51))},
    "min_tokens": {"logit_bias": {2: 100.0}, "min_tokens": 15, "ignore_eos": False},
    "stop_token_ids": {"logit_bias": {50: 100.0}, "min_tokens": 15, "stop_token_ids": (50,)},
    "json_schema": grammar("json_schema", json.dumps(SCHEMA)),
    "regex": grammar("regex", r"([a-c]{2}\d){6}"),
    "choice": grammar("literal", "Zurich, Switzerland", "Zug, also Switzerland"),
    "grammar": grammar("grammar", 'root ::= "(" root ")" | [x-z]{16}'),
    "reasoning": grammar(
        "regex",
        "[0-9]{9}",
        reasoning=ReasoningBlock(ReasoningMarker("<think>"), ReasoningMarker("</think>", 1), opened=True),
    )
    | {"logit_bias": {1: 7.0}},
    "custom_processor": {"logits_processors": {"Tilt": '{"by": 8}'}},
    "prompt_logprobs": {"prompt_logprobs": 2},
    "priority": {"priority": 3},
    "cache_salt": {"cache_salt": "mine"},
    "embedding": {"task": "pool"},
}
FEATURES["everything"] = {
    **FEATURES["json_schema"],
    **FEATURES["custom_processor"],
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.001,
    "logit_bias": {70: 3.0},
    "repetition_penalty": 1.2,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.3,
    "bad_words": ((70, 70),),
    "min_tokens": 5,
    "priority": 1,
}


@dataclasses.dataclass(frozen=True)
class Mode:
    steps: int = 1
    proposer: str = ""
    warm: bool = False
    max_tokens: int = 128
    blocks: int = 256
    joins: bool = False
    overlap: bool = False
    resumes: bool = False
    threads: int = 1


MODES = {
    "multi_step": Mode(steps=4),
    "speculation": Mode(proposer="mostly right"),
    "ngram": Mode(proposer="ngram", joins=True),
    "prefix_hit": Mode(warm=True),
    "chunked_prefill": Mode(max_tokens=7),
    "preemption": Mode(blocks=14, joins=True),
    "joining": Mode(joins=True),
    "overlap": Mode(overlap=True, joins=True),
    "overlapped_speculation": Mode(proposer="mostly right", overlap=True, joins=True),
    "resume": Mode(resumes=True),
    "threads": Mode(threads=3),
    "all": Mode(steps=3, proposer="mostly right", warm=True, max_tokens=7, blocks=14, joins=True, threads=3),
    "all_overlapped": Mode(steps=3, warm=True, max_tokens=7, blocks=14, joins=True, overlap=True, resumes=True),
}


class MostlyRight:
    """Knows the answer, and spoils every fifth token."""

    drafts_ahead = True

    def __init__(self, answer):
        self.answer = answer

    def propose(self, sequences, limits):
        return [self._drafts(sequence, limit) for sequence, limit in zip(sequences, limits, strict=True)]

    def _drafts(self, sequence, limit):
        at = len(sequence.tokens) + len(live_drafts(sequence.in_flight_drafts)) - sequence.prompt_len
        ahead = list(enumerate(self.answer if sequence.id == 0 else [60] * 99))[at : at + min(limit, 3)]
        return [sequence.tokens[-1] if index % 5 == 3 else token for index, token in ahead]

    def observe(self, sequence, drafted, accepted):
        pass

    def forget(self, sequence):
        pass


class NgramAfterAQuote:
    """The real n-gram proposer, which sees the request under test as if its answer had been quoted before it.

    A random model repeats nothing, so without the quote that request would get no drafts.
    """

    drafts_ahead = True

    def __init__(self, answer):
        self.ngram = NgramProposer(3)
        self.quote = [*PROMPT[-6:], *answer, 0]
        self.quoted = types.SimpleNamespace(tokens=[], proposer_state=None)

    def view(self, sequence):
        if sequence.id != 0:
            return sequence
        self.quoted.tokens = self.quote + sequence.tokens
        self.quoted.in_flight_row, self.quoted.in_flight_drafts = sequence.in_flight_row, sequence.in_flight_drafts
        return self.quoted

    def propose(self, sequences, limits):
        return self.ngram.propose(list(map(self.view, sequences)), limits)

    def observe(self, sequence, drafted, accepted):
        self.ngram.observe(self.view(sequence), drafted, accepted)

    def forget(self, sequence):
        self.ngram.forget(sequence)


PROPOSERS = {"mostly right": MostlyRight, "ngram": NgramAfterAQuote}


def run_matrix(settings, adapter, threads, baselines=None):
    """Returns the baselines, and {(feature, mode): (result, counters)} for the modes with this many threads."""
    options = EngineOptions(
        **settings,
        kernels="cpu",
        threads=threads,
        block_size=8,
        max_model_len=96,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        num_speculative_tokens=3,
        logits_processors=("tests.support.matrix:Tilt",),
    )
    backend = build_backend(options)
    asks = {
        name: request(0, PROMPT, LENGTH, **{"temperature": 1.0, "ignore_eos": True, **feature}, **common)
        for common in [{"seed": 7, "logprobs": 3, "adapter": adapter}]
        for name, feature in FEATURES.items()
    }
    plainest = dataclasses.replace(options, enable_prefix_caching=False)
    baselines = baselines or {name: run(_engine(backend, plainest, Mode()), ask)[0] for name, ask in asks.items()}
    cells = {
        (name, mode_name): _cell(_engine(backend, options, mode, baselines[name]), mode, ask, baselines[name])
        for mode_name, mode in MODES.items()
        if mode.threads == threads
        for name, ask in asks.items()
    }
    backend.worker.runner.group.close()
    return baselines, cells


def _engine(backend, options, mode, baseline=None):
    """A fresh scheduler and loop over the weights that are already loaded."""
    runner = backend.worker.runner
    runner.limits = dataclasses.replace(runner.limits, max_tokens=mode.max_tokens, max_drafts=3 * bool(mode.proposer))
    runner.device.asynchronous = mode.overlap
    options = dataclasses.replace(options, num_scheduler_steps=mode.steps)
    engine = assemble_engine(
        options, dataclasses.replace(backend.worker, num_blocks=mode.blocks), backend.engine.input_processor
    )
    if mode.proposer:
        engine.speculator.proposer = PROPOSERS[mode.proposer](baseline.tokens)
    return engine


def _cell(engine, mode, ask, baseline):
    if mode.warm:
        run(engine, request(9, PROMPT[:20], 1, adapter=ask.adapter, cache_salt=ask.cache_salt))
    skipped = min(3, len(baseline.tokens)) if mode.resumes else 0
    ask = dataclasses.replace(ask, output=baseline.tokens[:skipped])
    results = {}
    if mode.joins:
        # It outranks the request under test, grows until the small cache is full, and loops for the n-gram proposer.
        submit(engine, request(1, [60] * 45, 45, priority=-1, logit_bias={60: 100}))
        submit(engine, request(2, [61] * 3, 12, 1.0, priority=-1, frequency_penalty=1, ignore_eos=True, logprobs=1))
        while 2 not in results:
            advance(engine, results, steps=1)
    company = len(engine.scheduler.running)
    sequence = engine.input_processor.prepare(ask)
    engine.add(sequence)
    own_accepted = []
    if engine.speculator:
        proposer, observe = engine.speculator.proposer, engine.speculator.proposer.observe

        def count_and_observe(observed, drafted, accepted):
            own_accepted.append(accepted if observed is sequence else 0)
            observe(observed, drafted, accepted)

        proposer.observe = count_and_observe
    preempted = unknown = 0
    cache = engine.scheduler.cache
    while engine.busy:
        was_running = 0 in engine.scheduler.running
        # Windows free blocks as fast as they take them, so the small cache has to be filled by hand.
        squeezes = mode.blocks < 20 and cache.windows[-1].size and was_running and not preempted
        taken = [cache.pool.allocate() for _ in range(cache.pool.num_free if squeezes else 0)]
        advance(engine, results, steps=1)
        cache.pool.free(taken)
        preempted += was_running and not sequence.ended and 0 not in engine.scheduler.running
        unknown += sequence.in_flight_row is not None
    assert_idle(engine)
    counters = dataclasses.asdict(engine.stats) | {
        "company": company,
        "own_accepted": sum(own_accepted),
        "preempted": preempted,
        "unknown": unknown,
        "recurrent": bool(cache.states),
        "skipped": skipped,
        "threads": engine.runner.kernels.threads,
        "ranks": engine.runner.group.size,
    }
    return results[0], counters
