"""Logits processors that slow, hang or kill a real engine on request."""

import time
from pathlib import Path

from tests.support.processes import wait_until
from tokenwire_backend.logits_processor import LogitsProcessor


class Hold(LogitsProcessor):
    """`start_when` and `step_when` name files to wait for, in the constructor and in each step."""

    def __init__(self, seconds=0.0, start_when="/", step_when="/"):
        wait_until(Path(start_when).exists)
        self.seconds, self.step_when = seconds, Path(step_when)

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        time.sleep(self.seconds)
        wait_until(self.step_when.exists)
        return logits


class Crash(LogitsProcessor):
    def __call__(self, prompt_token_ids, output_token_ids, logits):
        raise GeneratorExit  # no Exception, so it takes the engine's thread down as a fault of our own would
