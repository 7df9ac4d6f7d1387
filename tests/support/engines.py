"""Drives an engine in this process."""

from dataclasses import dataclass, field

from tokenwire_backend.engine.request import EngineRequest, SamplingParams


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    embedding: list | None = None
    end: str | None = None
    error: str = field(default="", compare=False)
    cached_tokens: int | None = field(default=None, compare=False)
    messages: int = field(default=0, compare=False)

    def add(self, output):
        assert self.end is None, "an output came after the last"
        assert (output.cached_tokens is not None) == (self.messages == 0)
        assert not (output.prompt_logprobs and self.tokens)
        self.messages += 1
        self.tokens += output.token_ids
        self.logprobs += output.logprobs or []
        self.prompt_logprobs += output.prompt_logprobs or []
        self.embedding = output.embedding
        self.end = "error" if output.error else output.finish
        self.error = output.error.message if output.error else ""
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens


def request(id, prompt, max_tokens=8, temperature=0.0, **settings):
    """Keywords go to the request or to its sampling parameters, whichever has them."""
    own = {name: settings.pop(name) for name in list(settings) if name in EngineRequest.__dataclass_fields__}
    return EngineRequest(id, list(prompt), SamplingParams(max_tokens, temperature=temperature, **settings), **own)


def submit(engine, *requests):
    for each in requests:
        engine.add(engine.input_processor.prepare(each))


def advance(engine, results, steps=100_000):
    for _ in range(steps):
        if not engine.busy:
            break
        for output in engine.step():
            results.setdefault(output.id, Result()).add(output)
    return results


def run(engine, *requests):
    """The results, in the order of the requests."""
    submit(engine, *requests)
    results = advance(engine, {})
    assert_idle(engine)
    return [results[each.id] for each in requests]


def assert_idle(engine):
    scheduler, pool = engine.scheduler, engine.scheduler.cache.pool
    assert not engine.busy and not scheduler.running and not scheduler.waiting
    assert not scheduler.adapter_slots.parked() and not any(slot.holders for slot in scheduler.adapter_slots._slots)
    assert sorted([*pool._empty, *pool._evictable]) == list(range(pool.num_blocks))
    assert not any(pool._ref_counts) and not scheduler.tenants.children
    assert set(pool._evictable) == set(pool._hash_of) == set(pool._block_of.values())
    if states := scheduler.cache.states:
        assert states.pool.num_free == states.pool.num_blocks and not any(states.pool._ref_counts)
        assert not states._running and set(states.pool._evictable) == set(states.pool._hash_of)
    assert sorted(scheduler._free_rows) == list(range(engine.runner.limits.max_seqs))
