"""What routing needs to know of a request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from tokenwire.backend.v1 import engine_pb2
from tokenwire_frontend.routing.catalog import CatalogEntry
from tokenwire_frontend.routing.link import BackendLink


class SequenceGroup(Protocol):
    """A request's task: what to submit for each sequence, and what to do with its outputs."""

    def submit(self, index: int, may_share: bool, /) -> engine_pb2.Submit:
        """With `may_share`, it may be `another_choice` of the submit before it."""

    def feed(self, index: int, output: engine_pb2.Output, /) -> bool: ...


G = TypeVar("G", bound=SequenceGroup)


@dataclass(frozen=True)
class RoutingPlan(Generic[G]):
    """A request as prepared for one model."""

    model: CatalogEntry
    group: G
    sequences: int
    prompt_tokens: int
    context: int
    """The most tokens that one of its sequences can reach."""
    key: bytes = b""
    """For the balancer: requests with one key share a prefix."""
    token_weight: int = 1
    """What one token adds to the unread count: itself and its logprobs."""
    next_round: Callable[[], int] | None = None
    """For work in rounds, such as beam search: how many sequences follow once these have all ended."""
    may_split: bool = False
    """Its prompt is worth computing on a prefill backend first."""
    is_prefill: bool = False
    """A router wants its prompt computed for another server, so it belongs on a prefill backend."""
    blocks_from: engine_pb2.Peer | None = None
    """The server that a router had compute its prompt."""

    def fits(self, link: BackendLink) -> bool:
        ours, theirs = self.model.engine, link.engine
        return link.model is self.model or (
            theirs.digest == ours.digest
            and self.context <= theirs.max_model_len
            and (self.context < ours.max_model_len or theirs.max_model_len == ours.max_model_len)
            and set(ours.logits_processors) <= set(theirs.logits_processors)
        )
