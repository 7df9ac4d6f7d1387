"""One request's state inside the engine.

`num_computed` counts the tokens whose keys and values are in the cache, or will be when the steps
already launched have run. The scheduler's job is to make it catch up with `len(tokens)`.
"""

import time
from typing import TYPE_CHECKING, Any

from tokenwire_backend.engine.prompt_images import PromptImages
from tokenwire_backend.engine.request import EngineOutput, EngineRequest
from tokenwire_backend.engine.tenants import Account

if TYPE_CHECKING:
    from tokenwire_backend.sampling.processors import SequenceProcessor
    from tokenwire_backend.weights.loaded_adapter import LoadedAdapter

NO_ADAPTER = -1
VOID_DRAFT = -2  # in place of a draft that was launched but cannot be accepted: no sampled token equals it
_NO_ACCOUNT = Account()


class Sequence:
    # With over 30 attributes and no slots, CPython reads each more slowly, and a step reads thousands.
    __slots__ = (
        *("id", "request", "params", "adapter", "adapter_digest", "adapter_slot", "stop_ids", "tokens", "prompt_len"),
        *("max_len", "images", "second_segment", "ended", "unsent_output"),
        *("priority", "account", "arrival", "created", "started", "is_heavy"),
        *("num_reserved", "num_computed", "num_committed", "num_shared", "blocks", "prompt_hashes", "output_hashes"),
        *("table_row", "table_len", "processors", "packed_sampling", "in_flight_row", "proposer_state"),
        *("in_flight_drafts", "hidden_positions", "pooler_state", "__weakref__"),
    )

    def __init__(
        self, request: EngineRequest, *, max_len: int, stop_ids: frozenset[int], adapter: "LoadedAdapter | None" = None
    ) -> None:
        self.id = request.id
        self.request = request
        self.params = request.params
        self.adapter = adapter
        self.adapter_digest = adapter.digest if adapter else ""
        self.adapter_slot = NO_ADAPTER  # until `AdapterSlots` gives its adapter one
        self.stop_ids = stop_ids
        self.tokens = [*request.prompt, *request.output]
        self.prompt_len = len(request.prompt)
        self.max_len = max_len  # the sequence ends when `tokens` is this long
        self.images: PromptImages | None = None
        self.second_segment = 0  # for a model with token types: where those of type 1 start, if any do
        self.ended = False
        self.unsent_output: EngineOutput | None = None

        # Scheduling.
        self.priority: float = request.priority
        self.account = _NO_ACCOUNT  # its tenant's, once the scheduler has it
        self.arrival = 0
        self.created = time.monotonic()
        self.started = False
        self.is_heavy = False  # its prompt is more than a step's work; see `StepBudget`

        # The cache. The counts are in tokens.
        self.num_reserved = 0  # what `blocks` has room for
        self.num_computed = 0
        self.num_committed = 0  # what has been offered to the prefix cache
        self.num_shared = 0  # what its last match found cached; recurrent state may be saved for less
        self.blocks: list[int] = []
        # The hashes of full blocks, filled in on demand. A request's choices share one list for their prompt.
        self.prompt_hashes: list[bytes] = []
        self.output_hashes: list[bytes] = []
        self.table_row = -1  # the sequence's row of the device's block table, while it runs
        self.table_len = 0  # how many of `blocks` that row already holds

        # Sampling.
        self.processors: list[SequenceProcessor] = []
        self.packed_sampling = b""  # the seed, temperature and cut-offs, from `pack_sampling`
        self.in_flight_row: int | None = None  # while its next token is being sampled: that token's row
        self.in_flight_drafts: tuple[int, ...] = ()  # those that the same step verifies, in the rows after it
        self.proposer_state: Any = None

        # Prompt logprobs and pooling.
        self.hidden_positions = range(0)  # prompt positions whose hidden states are still needed
        self.pooler_state: Any = None

    @property
    def max_reusable(self) -> int:
        """The most tokens that a prefix hit may cover. A cached token yields no hidden state, and no logits."""
        return self.hidden_positions.start if self.hidden_positions else len(self.tokens) - 1

    def can_sample(self) -> bool:
        """False while a processor, such as a slow grammar, is still working on another thread."""
        in_flight = self.in_flight_row is not None
        return all(processor.is_ready(token_in_flight=in_flight) for processor in self.processors)

    def next_output(self) -> EngineOutput:
        """The output that collects new tokens until the engine sends it."""
        if self.unsent_output is None:
            self.unsent_output = EngineOutput(self.id, [])
        return self.unsent_output


def live_drafts(drafts: tuple[int, ...]) -> tuple[int, ...]:
    """Those that may still be accepted."""
    return drafts[: drafts.index(VOID_DRAFT)] if VOID_DRAFT in drafts else drafts
