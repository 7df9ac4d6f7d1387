"""The engine's counters. Only the engine's thread writes them, and any thread may read them."""

from dataclasses import dataclass


@dataclass(slots=True)
class EngineStats:
    steps: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0  # in tokens, like the hits
    prefix_cache_hits: int = 0
    preemptions: int = 0
    partial_chunks: int = 0  # times that the token budget cut a prompt short
    draft_tokens: int = 0
    accepted_tokens: int = 0
