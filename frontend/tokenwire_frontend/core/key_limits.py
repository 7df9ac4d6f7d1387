"""What each API key may use of this process: its share of the requests in flight, and its own optional limits.

With no --api-key, all requests count as one key. So the tables here are never larger than the list of keys.
"""

import math
import time
from collections import defaultdict

from tokenwire._common.fair_places import FairPlaces
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.options import FrontendOptions


class _TokenBucket:
    """Holds a minute's tokens at most. A reply's length is known only at its end, so the balance may go negative."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._balance, self._updated = float(per_minute), time.monotonic()

    def spend(self, tokens: int) -> None:
        now = time.monotonic()
        self._balance = min(self._balance + (now - self._updated) * self._per_minute / 60, self._per_minute) - tokens
        self._updated = now

    def seconds_until_positive(self) -> int:
        self.spend(0)
        return max(0, math.ceil((1 - self._balance) * 60 / self._per_minute))


class KeyLimits:
    def __init__(self, options: FrontendOptions) -> None:
        self._options = options
        self._in_flight = FairPlaces(options.max_concurrent_requests)
        self._buckets = defaultdict[str, _TokenBucket](lambda: _TokenBucket(options.max_tokens_per_minute_per_key or 0))

    def accept(self, ctx: RequestContext) -> None:
        """Holds a place until the request ends, or refuses the request."""
        key, limit = (ctx.key_id,), self._options.max_concurrent_requests_per_key
        if limit is not None and self._in_flight.held(key) >= limit:
            message = (
                f"this API key has {limit} requests in flight (--max-concurrent-requests-per-key): try again shortly"
            )
            raise RequestError(message, code=ErrorCode.OVERLOADED)
        if not self._in_flight.has_room(1) and not self._in_flight.is_owed(key, 1):
            raise RequestError("too many requests are in flight: try again shortly", code=ErrorCode.OVERLOADED)
        self._in_flight.take(key)
        ctx.on_end.append(lambda: self._in_flight.give_back(key))

    def spend_tokens(self, ctx: RequestContext, prompt_tokens: int) -> None:
        """Pays for a prompt now, so that a burst cannot outrun the limit, and settles the rest at the end."""
        limit = self._options.max_tokens_per_minute_per_key
        if limit is None or not prompt_tokens:
            return
        bucket = self._buckets[ctx.key_id]
        if not ctx.prepaid_tokens:  # a request with several prompts is let in or refused as a whole
            if seconds := bucket.seconds_until_positive():
                message = f"this API key has used its {limit} tokens a minute (--max-tokens-per-minute-per-key)"
                raise RequestError(
                    f"{message}: try again in {seconds} s", code=ErrorCode.OVERLOADED, retry_after=seconds
                )
            ctx.on_end.append(lambda: bucket.spend(ctx.prompt_tokens + ctx.generated_tokens - ctx.prepaid_tokens))
        ctx.prepaid_tokens += prompt_tokens
        bucket.spend(prompt_tokens)
