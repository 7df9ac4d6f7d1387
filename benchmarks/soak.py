"""Mixed requests through two frontends and two backends, while backends are killed and clients give up.

    python -m benchmarks.soak [--model MODEL] [--requests 2000] [--kills 20]

It exits with 0 only if no request fails, every finished reply equals that of an undisturbed run, the gauges
return to zero and memory stays flat. Most of its few minutes go to restarting backends. The default model is a
tiny random one.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop
from google.protobuf.json_format import ParseDict

from tests.support.processes import Server, backend, frontend, wait_until
from tests.support.tiny import tiny_checkpoint
from tokenwire._common.replies import join
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc

WAYS = ["grpc", "grpc stream", "http", "http stream"] * 4 + ["embed"]
FEATURES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"n": 3},
    {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.2},
    {"structured_outputs": {"regex": r"([a-z]{2,6} [0-9]{1,3}, ){12}done"}},
    {"structured_outputs": {"regex": "[ab]{400}"}, "stop": ["abbbabaa"], "n": 2},
    {"min_tokens": 20, "top_p": 0.9, "top_k": 40},
    {"ignore_eos": True, "logit_bias": {"70": 2.0}},
]
CANCELLED_SHARE = 0.1
ALLOWED_GROWTH_MIB = 16
PATIENCE = 300


@dataclass(frozen=True)
class Case:
    way: str
    text: str
    sampling: dict[str, Any]
    frontend: int
    gives_up_after: float | None


def make_case(number: int) -> Case:
    rng = random.Random(number)
    text = f"Topic {rng.randrange(8)}. " * rng.choice((1, 12)) + rng.randbytes(rng.randint(1, 30)).hex()
    sampling = {"seed": number, "max_tokens": rng.randint(20, 200), "return_token_ids": True, **rng.choice(FEATURES)}
    gives_up_after = rng.uniform(0, 0.3) if rng.random() < CANCELLED_SHARE else None
    return Case(rng.choice(WAYS), text, sampling, rng.randrange(2), gives_up_after)


class Soak:
    def __init__(self, model: str, started: list[Server]) -> None:
        self._model, self._started = model, started
        self.backends = [self._start_backend(0), self._start_backend(0)]
        self.frontends = [frontend(*self.backends, "--disable-log-requests") for _ in range(2)]
        started += self.frontends
        self.wait_until_whole()
        self._urls = [server.url for server in self.frontends]
        channels = (grpc.aio.insecure_channel(server.address) for server in self.frontends)
        self._clients = [inference_pb2_grpc.InferenceServiceStub(channel) for channel in channels]
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)

    def _start_backend(self, port: int) -> Server:
        self._started.append(
            backend(self._model, "--threads", 1, "--num-gpu-blocks-override", 1024, "--grpc-port", port)
        )
        return self._started[-1]

    def wait_until_whole(self) -> None:
        wait_until(lambda: all(server.metric("ready_backends") == 2 for server in self.frontends))

    def kill_and_restart(self, index: int) -> None:
        victim = self.backends[index]
        before = victim.metric("generation_tokens_total")
        with contextlib.suppress(AssertionError):
            wait_until(lambda: victim.metric("generation_tokens_total") > before + 50, timeout=5)
        victim.kill()
        self.backends[index] = self._start_backend(victim.grpc_port)
        self.backends[index].wait_ready()
        self.wait_until_whole()

    async def run(self, case: Case, delay: float = 0, *, may_give_up: bool = True) -> object:
        """The reply, None if the client gave up, or the exception."""
        await asyncio.sleep(delay)
        gives_up = may_give_up and case.gives_up_after is not None
        try:
            async with asyncio.timeout(case.gives_up_after if gives_up else PATIENCE):
                return await (self._over_http(case) if "http" in case.way else self._over_grpc(case))
        except (TimeoutError, grpc.RpcError, aiohttp.ClientError, KeyError) as error:
            return None if gives_up and isinstance(error, TimeoutError) else error

    async def _over_grpc(self, case: Case) -> object:
        client = self._clients[case.frontend]
        if case.way == "embed":
            return list((await client.Embed(pb.EmbedRequest(inputs=[pb.EmbedInput(text=case.text)] * 2))).embeddings)
        request = ParseDict({"prompt": case.text, "sampling": case.sampling | {"logprobs": 1}}, pb.GenerateRequest())
        if case.way == "grpc":
            return list((await client.Generate(request)).choices)
        return list(join([piece async for piece in client.GenerateStream(request)]).choices)

    async def _over_http(self, case: Case) -> object:
        body = {"messages": [{"role": "user", "content": case.text}], "stream": "stream" in case.way, **case.sampling}
        async with self.session.post(f"{self._urls[case.frontend]}/v1/chat/completions", json=body) as reply:
            text = await reply.text()
        if case.way == "http":
            return json.loads(text)["choices"]
        joined: dict[int, tuple[str, list[int], str | None]] = {}
        for event in text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
            for choice in json.loads(event.removeprefix("data: "))["choices"]:
                content, ids, _ = joined.get(choice["index"], ("", [], None))
                content += choice["delta"].get("content") or ""
                joined[choice["index"]] = content, ids + choice.get("token_ids", []), choice["finish_reason"]
        return joined

    def gauges(self) -> float:
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        at_backends = sum(server.metric(name) for server in self.backends for name in names)
        return at_backends + sum(server.metric("num_requests_in_flight") for server in self.frontends)


def resident_mib(servers: list[Server]) -> list[int]:
    return [psutil.Process(server.process.pid).memory_info().rss >> 20 for server in servers]


async def soak(model: str, started: list[Server], requests: int, kills: int) -> bool:
    cluster, rng = Soak(model, started), random.Random(0)
    cases = [make_case(number) for number in range(requests)]
    rounds = [cases[number * requests // kills : (number + 1) * requests // kills] for number in range(kills)]
    disturbed: list[object] = []
    calm: list[object] = []
    frontend_memory, backend_memory = [], []
    async with cluster.session:
        for number, some in enumerate(rounds):
            # Most are running when the backend dies. The others come while it is away.
            runs = [cluster.run(case, 0 if rng.random() < 0.7 else rng.uniform(0, 5)) for case in some]
            _, *replies = await asyncio.gather(asyncio.to_thread(cluster.kill_and_restart, rng.randrange(2)), *runs)
            disturbed += replies
            frontend_memory.append(resident_mib(cluster.frontends))
            print(f"kill {number + 1} of {kills}: frontends hold {frontend_memory[-1]} MiB", file=sys.stderr)
        for some in rounds:
            calm += await asyncio.gather(*(cluster.run(case, may_give_up=False) for case in some))
            backend_memory.append(resident_mib(cluster.backends))
    with contextlib.suppress(AssertionError):
        wait_until(lambda: cluster.gauges() == 0, timeout=10)

    outcomes = Counter({"equal": 0, "cancelled": 0, "different": 0, "failed": 0})
    for case, reply, expected in zip(cases, disturbed, calm, strict=True):
        errors = [each for each in (reply, expected) if isinstance(each, Exception)]
        outcome = (
            "failed" if errors else "cancelled" if reply is None else "equal" if reply == expected else "different"
        )
        outcomes[outcome] += 1
        if outcome in ("failed", "different"):
            print(f"{outcome}: {case} {errors}", file=sys.stderr)
    # Memory is compared from a quarter of the way in, once pools and caches have filled.
    growth = {
        side: max(last - first for first, last in zip(samples[kills // 4], samples[-1], strict=True))
        for side, samples in (("frontend", frontend_memory), ("backend", backend_memory))
    }
    results = {
        **outcomes,
        "kills": kills,
        "failovers": int(sum(server.metric("failovers_total") for server in cluster.frontends)),
        "gauges_at_the_end": cluster.gauges(),
        "memory_growth_mib": growth,
        "tracebacks": sum(server.logs().count("Traceback") for server in started),
    }
    print(json.dumps(results, indent=2))
    faults = outcomes["failed"], outcomes["different"], results["gauges_at_the_end"], results["tracebacks"]
    return not any(faults) and max(growth.values()) <= ALLOWED_GROWTH_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    started: list[Server] = []
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or tiny_checkpoint(folder, max_position_embeddings=1024)  # type: ignore[no-untyped-call]
        try:
            return 0 if uvloop.run(soak(str(model), started, args.requests, args.kills)) else 1
        finally:
            for server in started:
                server.kill()


if __name__ == "__main__":
    sys.exit(main())
