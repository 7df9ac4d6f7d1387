"""How much of one backend's cache hit rate two backends keep, and whether a hot prefix uses both.

    python -m benchmarks.routing [--model MODEL] [--chats 32] [--turns 6] [--concurrency 16]

Chats share a system prompt, and each turn goes to a random one of two frontends. The default model is a tiny
random one: hit rates depend on the traffic and not on the weights.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.support.calls import stub
from tests.support.processes import Server, backend, frontend, wait_until
from tests.support.tiny import tiny_checkpoint
from tokenwire.v1 import inference_pb2 as pb

SYSTEM = "You are a careful assistant. Answer in a sentence or two, and say so when you are unsure."


def hit_rate(frontends: Sequence[Server], salt: str, args: argparse.Namespace) -> float:
    clients = [stub(server) for server in frontends]

    def converse(number: int) -> list[pb.Usage]:
        rng, usages = random.Random(number), []
        request = pb.GenerateRequest(cache_salt=salt, sampling=pb.Sampling(max_tokens=24, seed=number))
        request.chat.messages.add(role="system", content=SYSTEM)
        for _ in range(args.turns):
            request.chat.messages.add(role="user", content=f"What is {rng.randbytes(rng.randint(10, 40)).hex()}?")
            reply = clients[rng.randrange(2) % len(clients)].Generate(request)
            request.chat.messages.add(role="assistant", content=reply.choices[0].text)
            usages.append(reply.usage)
        return usages

    with ThreadPoolExecutor(args.concurrency) as pool:
        usages = [usage for chat in pool.map(converse, range(args.chats)) for usage in chat]
    return sum(usage.cached_tokens for usage in usages) / sum(usage.prompt_tokens for usage in usages)


def hot_prefix_shares(server: Server, backends: Sequence[Server], args: argparse.Namespace) -> list[float]:
    before = [each.metric("generation_tokens_total") for each in backends]
    sampling = pb.Sampling(max_tokens=32, ignore_eos=True)
    requests = [pb.GenerateRequest(prompt=f"{SYSTEM * 4} {number}", sampling=sampling) for number in range(128)]
    with ThreadPoolExecutor(args.concurrency) as pool:
        list(pool.map(stub(server).Generate, requests))
    tokens = [each.metric("generation_tokens_total") - old for each, old in zip(backends, before, strict=True)]
    return [round(count / sum(tokens), 2) for count in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--chats", type=int, default=32)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--concurrency", type=int, default=16)
    args = parser.parse_args()

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model = args.model or tiny_checkpoint(folder, max_position_embeddings=4096)  # type: ignore[no-untyped-call]
        flags = ["--threads", 1, "--num-gpu-blocks-override", 4096]
        backends = [stack.enter_context(backend(model, *flags)) for _ in range(2)]
        alone, first, second = (stack.enter_context(frontend(*some)) for some in (backends[:1], backends, backends))
        wait_until(lambda: first.metric("ready_backends") == second.metric("ready_backends") == 2)
        one, two = hit_rate([alone], "one", args), hit_rate([first, second], "two", args)
        results = {
            "hit_rate_one_backend": round(one, 3),
            "hit_rate_two_backends": round(two, 3),
            "kept": round(two / one, 3),
            "hot_prefix_shares": hot_prefix_shares(first, backends, args),
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
