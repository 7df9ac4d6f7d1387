"""What speculation gains and a JSON schema costs, through real servers.

    python -m benchmarks.features [--model MODEL] [--repeats N]

Each figure is the median ratio of two runs that follow each other, in alternating order.
"""

import argparse
import asyncio
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

from tests.support.processes import Server, serve
from tokenwire.client import AsyncClient

PASSAGE = (
    "The harbour master keeps a list of every boat that leaves before dawn. She writes down its name, the number "
    "of people on board, and the hour at which it means to return. When the wind turns to the north, she calls "
    "each captain by radio and reads out the forecast twice. In twenty years only one boat has failed to answer, "
    "and that one was found at anchor behind the island, with its crew asleep and its nets full of mackerel."
)
COPYING = [f"Text: {PASSAGE}\n\nThe same text again, word for word.\n\nText: The harbour"]
ORIGINAL = [
    [{"role": "user", "content": text}]
    for text in ("Write a story about a lighthouse.", "Explain how vaccines work.", "Give advice to a new gardener.")
]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "city", "hobbies"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}  # so that it never ends before the token limit


def rate(server: Server, prompts: list[Any], *, together: bool = False, **settings: Any) -> float:
    """Generated tokens a second."""

    async def measure() -> float:
        async with AsyncClient(server.address) as client:
            await client.model_info()
            started = time.perf_counter()
            calls = [client.generate(prompt, ignore_eos=True, **settings) for prompt in prompts]
            replies = await asyncio.gather(*calls) if together else [await call for call in calls]
            return sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - started)

    return asyncio.run(measure())


def compare(name: str, repeats: int, with_it: Callable[[], float], without: Callable[[], float]) -> None:
    with_it(), without()
    pairs = [(with_it(), without()) if index % 2 else (without(), with_it())[::-1] for index in range(repeats)]
    rates = " against ".join(f"{statistics.median(column):.0f}" for column in zip(*pairs, strict=True))
    print(f"{name}: {statistics.median(a / b for a, b in pairs):.2f}x ({rates} tokens/s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=8)
    args = parser.parse_args()
    with serve(args.model) as plain, serve(args.model, "--num-speculative-tokens", 5) as drafting:
        for name, prompts in (("speculation, copying", COPYING), ("speculation, not copying", ORIGINAL)):

            def single(server: Server, prompts: list[Any] = prompts) -> float:
                return rate(server, prompts, temperature=0, max_tokens=80)

            compare(name, args.repeats, lambda: single(drafting), lambda: single(plain))
        for count in (1, 16):
            people = [[{"role": "user", "content": f"List {50 + n} people as JSON."}] for n in range(count)]

            def batch(prompts: list[Any] = people, **settings: Any) -> float:
                return rate(plain, prompts, together=True, temperature=0, max_tokens=96, **settings)

            with_schema = functools.partial(batch, structured_outputs={"json": SCHEMA})
            compare(f"a JSON schema, {count} at once", args.repeats, with_schema, batch)


if __name__ == "__main__":
    main()
