"""What one frontend process costs, over a backend that costs next to nothing.

    python -m benchmarks.frontend [--streams 256] [--tokens 2000] [--step-ms 5]

The client and the fake backend share the machine with it, so the figures by CPU time are the steadier ones.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop

from tests.support.processes import Server, fake_backend, frontend
from tokenwire._common.checkpoint import locate, read_model_files
from tokenwire.backend.v1 import engine_pb2, engine_pb2_grpc
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc

QUESTION = "Explain in a few sentences why the sky is blue, and why sunsets are red."


def cpu_seconds(server: Server) -> float:
    times = psutil.Process(server.process.pid).cpu_times()
    return times.user + times.system


def chat(tokens: int) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        chat=pb.Chat(messages=[pb.Message(role="user", content=QUESTION)]), sampling=pb.Sampling(max_tokens=tokens)
    )


async def throughput(server: Server, stream: Callable[[], Awaitable[int]], streams: int) -> dict[str, float]:
    """`stream` reads one reply, and returns how many messages it came in."""
    tokens_before, cpu, began = server.metric("request_generation_tokens_sum"), cpu_seconds(server), time.perf_counter()
    messages = sum(await asyncio.gather(*(stream() for _ in range(streams))))
    seconds, cpu = time.perf_counter() - began, cpu_seconds(server) - cpu
    tokens = server.metric("request_generation_tokens_sum") - tokens_before
    return {
        "tokens_per_s": round(tokens / seconds),
        "tokens_per_message": round(tokens / messages, 1),
        "cpu_us_per_token": round(cpu / tokens * 1e6, 1),
        "share_of_a_core": round(cpu / seconds, 2),
    }


async def streaming(server: Server, streams: int, tokens: int) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": tokens, "stream": True}
    async with (
        grpc.aio.insecure_channel(server.address) as channel,
        aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        # Replies are left unparsed, to keep the client light.
        method: Any = channel.unary_stream("/tokenwire.v1.InferenceService/GenerateStream")

        async def over_grpc() -> int:
            return len([None async for _ in method(chat(tokens).SerializeToString())])

        async def over_http() -> int:
            async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
                return (await reply.read()).count(b"\n\n") - 1

        return {
            "grpc": await throughput(server, over_grpc, streams),
            "http": await throughput(server, over_http, streams),
        }


async def first_token(server: Server, backend: Server, repeats: int) -> dict[str, float]:
    """Medians through the frontend and straight to the backend, taken in turns."""
    async with (
        grpc.aio.insecure_channel(server.address) as public,
        grpc.aio.insecure_channel(backend.address) as internal,
    ):
        client, link = (
            inference_pb2_grpc.InferenceServiceStub(public),
            engine_pb2_grpc.EngineServiceStub(internal).Exchange(),
        )
        ids = (await client.Render(chat(1))).token_ids
        through, direct, cpu = [], [], cpu_seconds(server)
        for number in range(repeats):
            began = time.perf_counter()
            call = client.GenerateStream(chat(1))
            await call.read()
            through.append(time.perf_counter() - began)
            await call.read()

            submit = engine_pb2.Submit(id=number, prompt_token_ids=ids, sampling=engine_pb2.Sampling(max_tokens=1))
            began = time.perf_counter()
            await link.write(engine_pb2.ExchangeRequest(submits=[submit]))
            while not getattr(await link.read(), "outputs"):  # noqa: B009
                pass
            direct.append(time.perf_counter() - began)
    return {
        "through_frontend_ms": round(statistics.median(through) * 1e3, 2),
        "added_ms": round((statistics.median(through) - statistics.median(direct)) * 1e3, 2),
        "cpu_ms_per_request": round((cpu_seconds(server) - cpu) / repeats * 1e3, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=2000, help="in each stream: enough that all overlap")
    parser.add_argument("--step-ms", type=float, default=5, help="the backend gives each stream a token this often")
    parser.add_argument("--requests", type=int, default=500, help="for the time to the first token")
    parser.add_argument("--idle-seconds", type=float, default=10)
    args = parser.parse_args()

    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "files.json")
        files.write_bytes(read_model_files(locate(args.model)).to_bytes())
        with fake_backend("--files", files) as backend:
            began = time.perf_counter()
            with frontend(backend) as server:
                results["ready"] = {
                    "seconds": round(time.perf_counter() - began, 2),
                    "cpu_seconds": cpu_seconds(server),
                }
                cpu = cpu_seconds(server)
                time.sleep(args.idle_seconds)
                results["idle_percent_of_a_core"] = round((cpu_seconds(server) - cpu) / args.idle_seconds * 100, 2)
                results["first_token"] = uvloop.run(first_token(server, backend, args.requests))
        flags = ["--files", files, "--step-seconds", args.step_ms / 1e3, "--max-num-seqs", args.streams]
        with fake_backend(*flags) as backend, frontend(backend) as server:
            results["offered_tokens_per_s"] = round(args.streams / args.step_ms * 1e3)
            results |= uvloop.run(streaming(server, args.streams, args.tokens))
            results["resident_mib"] = psutil.Process(server.process.pid).memory_info().rss >> 20
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
