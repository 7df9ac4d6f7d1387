"""One request's state inside the engine.

`computed` counts the tokens whose keys and values are in the cache, or will be once the steps that
are already launched have run. Scheduling is making it catch up with `tokens`.
"""

import time
from typing import TYPE_CHECKING, Any

from tokenwire_backend.request import Output, Request

if TYPE_CHECKING:
    from tokenwire_backend.sampling.processors import Processor


class Sequence:
    def __init__(self, request: Request, *, max_len: int, stop_ids: frozenset[int], adapter: int = -1) -> None:
        self.id = request.id
        self.request = request
        self.params = request.params
        self.adapter = adapter
        self.stop_ids = stop_ids
        self.tokens = [*request.prompt, *request.output]
        self.prompt_len = len(request.prompt)
        self.max_len = max_len  # it ends when `tokens` is this long
        self.processors: list[Processor] = []
        self.draw = b""  # its sampling settings, packed
        self.ended = False

        # Its place in the queue.
        self.priority: float = request.priority
        self.arrival = 0
        self.created = time.monotonic()
        self.started = False

        # Its place in the cache.
        self.computed = 0
        self.blocks: list[int] = []
        self.hashes: list[bytes] = []  # of its full blocks of known tokens, as far as anyone has asked
        self.published = 0  # leading blocks that the prefix cache has been offered
        self.table_row = -1  # its row of the device's block table, while it runs
        self.table_len = 0  # leading blocks that the row holds

        # A token that is being sampled: its row in the last step's samples. There is at most one.
        self.unknown_row: int | None = None
        # Prompt positions whose hidden states are still wanted, for prompt logprobs or an embedding.
        self.unread = range(0)
        self.pooled: Any = None
        self.draft_state: Any = None
        self.output: Output | None = None  # not yet handed out

    def news(self) -> Output:
        if self.output is None:
            self.output = Output(self.id, [])
        return self.output
