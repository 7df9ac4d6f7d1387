"""The scheduler of an encoder, whose tokens all see each other: each step takes whole prompts, in the queue's order."""

from tokenwire_backend.engine.scheduler import ScheduledChunk, Scheduler


class EncoderScheduler(Scheduler):
    def schedule(self, *, admit: bool = True) -> list[ScheduledChunk]:
        """Every sequence ends in the step that it starts in, so none is running now."""
        plan, budget = [], self._max_num_tokens
        while self.waiting and self._free_rows:
            sequence = self.waiting.peek()
            budget -= len(sequence.tokens)
            if budget < 0 or not self._admit(sequence, []):
                break
            chunk = self._next_chunk(sequence, len(sequence.tokens))
            assert chunk is not None
            plan.append(chunk)
        return plan
