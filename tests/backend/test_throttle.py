"""The throttles bound what speculation may cost, and find most of what it can gain. Time is simulated."""

import random
from dataclasses import dataclass, replace

import pytest

from tokenwire_backend.speculation.throttle import Candidate, DraftThrottle, LookupThrottle, StepRecord

MAX_DRAFTS = 5


@dataclass(frozen=True)
class Machine:
    """A pass of the model takes 1, and each row adds `row`."""

    row: float
    draft_pass: float = 0.0
    draft_row: float = 0.0

    def best_speed(self, chance, batch_size):
        cost = (self.draft_pass + batch_size * (self.row + self.draft_row)) / (1 + batch_size * self.row)
        return max(sum(chance**at for at in range(count + 1)) / (1 + cost * count) for count in range(MAX_DRAFTS + 1))


CPU, GPU, SLOW_DRAFTS = Machine(0.1, 0.2, 0.04), Machine(0.003, 0.15, 0.0003), Machine(0.1, 1.2, 0.1)


def speed(throttle, machine, chance, batch_size, *, requests, prompt=50, reply=64, seed=0):
    """Against plain decoding. Each of the batch's streams sends its next request when its last has ended."""
    rng, reads = random.Random(seed), isinstance(throttle, DraftThrottle)
    left, backlogs, started = [0] * batch_size, [0] * batch_size, 0
    seconds = plain_seconds = 0.0
    while True:
        if ended := [at for at in range(batch_size) if not left[at]]:
            if (started := started + len(ended)) > requests * batch_size:
                return plain_seconds / seconds
            for at in ended:
                left[at], backlogs[at] = reply, prompt * reads
            step = StepRecord(0, prompt * len(ended), 1 + prompt * len(ended) * machine.row)
            throttle.observe_step(step)
            seconds, plain_seconds = seconds + step.seconds, plain_seconds + step.seconds
        limit, chosen = throttle.grant(batch_size, lambda: list(map(Candidate, backlogs, left)))
        step = StepRecord(batch_size, batch_size)
        for at in range(batch_size):
            count = min(MAX_DRAFTS if limit is None else limit, MAX_DRAFTS, left[at] - 1)
            if count and (chosen is None or at in chosen):
                read = min(backlogs[at], 64)
                backlogs[at], step.caught_up = backlogs[at] - read, step.caught_up + read
                if not backlogs[at]:
                    right = next((position for position in range(count) if rng.random() > chance), count)
                    throttle.observe_drafts(count, right)
                    step.drafted, step.accepted = step.drafted + count, step.accepted + right
                    step.longest, left[at] = max(step.longest, count), left[at] - right - 1
                    continue
            left[at], backlogs[at] = left[at] - 1, backlogs[at] + reads
        passes = max(step.longest, bool(step.caught_up))
        step.proposer_seconds = passes * machine.draft_pass + (step.caught_up + step.drafted) * machine.draft_row
        noise = rng.uniform(0.95, 1.05)
        step.seconds = step.proposer_seconds + noise * (1 + (batch_size + step.drafted) * machine.row)
        throttle.observe_step(step)
        seconds += step.seconds
        plain_seconds += noise * (1 + batch_size * machine.row) * (1 + step.accepted / batch_size)


@pytest.mark.parametrize("batch_size", [1, 12])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("machine", [CPU, GPU, SLOW_DRAFTS], ids=["cpu", "gpu", "slow"])
def test_a_draft_model_loses_little_and_finds_most_of_the_gain(machine, chance, batch_size):
    found = speed(DraftThrottle(MAX_DRAFTS), machine, chance, batch_size, requests=20, reply=256)
    assert found > max(0.97, 0.85 * machine.best_speed(chance, batch_size))


@pytest.mark.parametrize("prompt", [50, 2000])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6])
@pytest.mark.parametrize("requests", [1, 2, 8])
def test_catching_up_on_prompts_costs_little_even_in_a_short_run(prompt, chance, requests):
    for seed in range(10):
        assert speed(DraftThrottle(MAX_DRAFTS), CPU, chance, 12, requests=requests, prompt=prompt, seed=seed) > 0.97


@pytest.mark.parametrize("batch_size", [1, 12])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("row", [0.003, 0.1, 1.0])
def test_lookup_loses_little_and_finds_most_of_the_gain(row, chance, batch_size):
    found = speed(LookupThrottle(), Machine(row), chance, batch_size, requests=40, reply=256)
    assert found > max(0.97, 0.8 * Machine(row).best_speed(chance, batch_size))


@pytest.mark.parametrize("make", [LookupThrottle, lambda: DraftThrottle(MAX_DRAFTS)], ids=["lookup", "model"])
def test_drafting_stops_and_resumes_as_the_traffic_changes(make):
    throttle = make()
    machine = GPU if isinstance(throttle, DraftThrottle) else replace(CPU, draft_pass=0, draft_row=0)
    speeds = [speed(throttle, machine, chance, 4, requests=20, reply=256) for chance in (0.9, 0, 0.9)]
    assert speeds[1] > 0.97
    assert min(speeds[0], speeds[2]) > 0.8 * machine.best_speed(0.9, 4)


@pytest.mark.parametrize("prompt", [100, 300, 2000])
def test_a_first_request_with_a_long_prompt_and_a_short_reply_pays_for_no_try(prompt):
    assert speed(DraftThrottle(MAX_DRAFTS), CPU, 0.6, 1, requests=1, prompt=prompt, reply=16) > 0.97
