"""A backend with no model and no torch, whose tokens can be worked out by hand.

In a test's own process:

    with FakeBackend(smol_files, script=lambda submit: [7042, 2]) as backend, frontend(backend) as server: ...

As a process, for signals and benchmarks: `tests.support.processes.fake_backend("--step-seconds", "0.01")`.
It is also a LinkEndpoint, for a frontend in the same process. Its attributes may be changed while it runs.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import queue
import signal
import threading
import time
import zlib
from array import array
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenwire._common import network
from tokenwire._common.link import WriteResponse
from tokenwire._common.model_files import ModelFiles
from tokenwire.backend.v1 import engine_pb2 as link
from tokenwire.backend.v1 import engine_pb2_grpc

Script = Callable[[link.Submit], Sequence[int] | link.Error]
"""All of a sequence's tokens from the first on, or the error that refuses it."""

EOS = 257
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_files() -> ModelFiles:
    """A ChatML model whose token ids are its bytes, then <|im_start|> and <|im_end|>."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = itertools.count(256)
    tokenizer = Tokenizer(models.BPE({chr(b if b in printable else next(stand_ins)): b for b in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return ModelFiles(tokenizer.to_str(), {"eos_token": "<|im_end|>"}, {"default": _CHATML}, "fake", [EOS], {})


def letters(prompt: Sequence[int], seed: int, count: int) -> list[int]:
    """What is generated with no script: ids from 97 to 122, which are a to z in `byte_files`."""
    start = _start(prompt, seed)
    return [_letter(start, position) for position in range(count)]


def task_of(submit: link.Submit) -> str:
    return "pool" if submit.embed else "generate"


def _start(prompt: Sequence[int], seed: int) -> int:
    return zlib.crc32(array("q", [*prompt, seed]))


def _letter(start: int, position: int) -> int:
    return 97 + (start + position) ** 2 // 7 % 1009 % 26


@dataclass
class _FakeStream:
    pending: link.ExchangeResponse = field(default_factory=link.ExchangeResponse)
    outbox: queue.SimpleQueue[link.ExchangeResponse | None] = field(default_factory=queue.SimpleQueue)


@dataclass
class _FakeSequence:
    stream: _FakeStream
    submit: link.Submit
    script: Sequence[int] | None
    start: int
    position: int
    limit: int
    begun: bool = False


class FakeBackend(engine_pb2_grpc.EngineServiceServicer):
    """`info` overrides fields of EngineInfo. A script that runs out is followed by EOS."""

    def __init__(
        self,
        files: ModelFiles | None = None,
        script: Script | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        step_seconds: float = 0.0,
        tokens_per_step: int = 1,
        max_waiting: int = 4096,
        tls: network.Tls | None = None,
        tasks: Collection[str] = ("generate", "pool"),
        **info: Any,
    ) -> None:
        self.files = files or byte_files()
        self.script, self.step_seconds = script, step_seconds
        self.tokens_per_step, self.max_waiting = tokens_per_step, max_waiting
        self.tasks = tasks
        """What its checkpoint can do. Like the real backend, it refuses any other task."""
        self.state = link.STATE_SERVING
        self.kv_cache_usage = 0.0
        self.frozen = False
        """While true it admits sequences and sends heartbeats, but generates nothing."""
        self.hold_at = 1 << 31
        """Sequences that have this many tokens get no more."""
        self.poison: str | None = None
        """A cache_salt whose sequences kill the process once they run."""
        self.submits: list[link.Submit] = []
        """The latest that it was sent to run."""
        defaults = {
            "model": "fake",
            "digest": "fake-digest",
            "max_model_len": 8192,
            "vocab_size": Tokenizer.from_str(self.files.tokenizer_json).get_vocab_size(),
            "eos_token_ids": self.files.eos_token_ids,
            "block_size": 16,
            "caches_prefixes": True,
            "max_num_seqs": 256,
            "embedding_size": 8,
            "dtype": "float32",
            "device": "cpu",
            "kernels": "fake",
        }
        self.info = link.EngineInfo(**(defaults | info))
        self.sequences: dict[tuple[int, int], _FakeSequence] = {}
        self._streams: list[_FakeStream] = []
        self._cached_blocks: set[int] = set()
        self._lock = threading.Condition()
        self._stopped = False
        self._server = grpc.server(ThreadPoolExecutor(32), options=network.channel_options())
        engine_pb2_grpc.add_EngineServiceServicer_to_server(self, self._server)
        wanted = network.host_port(host, port)
        if tls:
            self.port = self._server.add_secure_port(wanted, tls.server_credentials())
        else:
            self.port = self._server.add_insecure_port(wanted)
        self.address = network.host_port(host, self.port)

    def __enter__(self) -> Self:
        self._server.start()
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """To a frontend this is a crash."""
        self._stopped = True
        self._server.stop(None).wait()

    def evict(self) -> None:
        """As at the end of a drain's grace period."""
        with self._lock:
            self.state = link.STATE_DRAINING
            self.fail(link.ERROR_CODE_UNAVAILABLE)

    def fail(self, code: "link.ErrorCode.ValueType" = link.ERROR_CODE_FAILED) -> None:
        """Ends every sequence in an error."""
        with self._lock:
            for sequence in self.sequences.values():
                sequence.stream.pending.outputs.add(id=sequence.submit.id).error.code = code
            self.sequences.clear()
            self._flush(everyone=True)

    def FetchFiles(self, request: link.FetchFilesRequest, context: Any) -> Iterator[link.FetchFilesResponse]:
        data = self.files.to_bytes()
        for offset in range(0, len(data), 1 << 20):
            yield link.FetchFilesResponse(chunk=data[offset : offset + (1 << 20)])

    def Exchange(self, requests: Any, context: Any) -> Iterator[link.ExchangeResponse]:
        stream = self._connect()
        threading.Thread(target=self._listen, args=(stream, requests), daemon=True).start()
        while response := stream.outbox.get():
            # Like the real one, it sends several steps together after a slow write.
            for _ in range(0 if response.HasField("info") else min(stream.outbox.qsize(), 64)):
                if (more := stream.outbox.get()) is None:
                    return
                response.admitted.extend(more.admitted)
                response.outputs.extend(more.outputs)
                response.load.CopyFrom(more.load)
            yield response

    def fetch_files(self, digest: str) -> bytes:
        return self.files.to_bytes()

    async def exchange(self, requests: AsyncIterator[link.ExchangeRequest], write: WriteResponse) -> None:
        async def listen() -> None:
            async for request in requests:
                self._handle(stream, request)

        stream = self._connect()
        listening = asyncio.create_task(listen())
        try:
            while response := await asyncio.to_thread(stream.outbox.get):
                await write(response)
        finally:
            listening.cancel()
            self._disconnect(stream)

    def _connect(self) -> _FakeStream:
        stream = _FakeStream()
        with self._lock:
            stream.outbox.put(link.ExchangeResponse(info=self.info, load=self._load()))
            self._streams.append(stream)
        return stream

    def _listen(self, stream: _FakeStream, requests: Iterator[link.ExchangeRequest]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for request in requests:
                self._handle(stream, request)
        self._disconnect(stream)

    def _handle(self, stream: _FakeStream, request: link.ExchangeRequest) -> None:
        with self._lock:
            self._admit(stream, request.submits)
            for cancelled in request.cancels:
                self.sequences.pop((id(stream), cancelled), None)
            self._flush()
            self._lock.notify()

    def _disconnect(self, stream: _FakeStream) -> None:
        with self._lock:
            self._streams = [each for each in self._streams if each is not stream]
            self.sequences = {key: each for key, each in self.sequences.items() if each.stream is not stream}
        stream.outbox.put(None)

    def _admit(self, stream: _FakeStream, submits: Sequence[link.Submit]) -> None:
        self.submits.extend(submit for submit in submits if not submit.check_only)
        del self.submits[:-10_000]
        full = len(self.sequences) + len(submits) > self.info.max_num_seqs + self.max_waiting
        for submit in submits:
            script = self._wrong_task(submit) or (self.script(submit) if self.script else None)
            if self.state != link.STATE_SERVING or full:
                script = link.Error(code=link.ERROR_CODE_OVERLOADED if full else link.ERROR_CODE_UNAVAILABLE)
            if isinstance(script, link.Error):
                stream.pending.outputs.add(id=submit.id, error=script)
                continue
            stream.pending.admitted.append(submit.id)
            if submit.check_only:
                stream.pending.outputs.add(id=submit.id, finish=link.FINISH_STOP)
                continue
            prompt = submit.prompt_token_ids
            start, limit = _start(prompt, submit.sampling.seed), self.info.max_model_len - len(prompt)
            self.sequences[id(stream), submit.id] = _FakeSequence(
                stream, submit, script, start, len(submit.output_token_ids), min(limit, submit.sampling.max_tokens)
            )

    def _wrong_task(self, submit: link.Submit) -> link.Error | None:
        """The real backend would ignore the other task's fields. This one refuses them, so that a test sees them."""
        task = task_of(submit)
        if task not in self.tasks:
            return link.Error(code=link.ERROR_CODE_INVALID, message=f"this checkpoint cannot {task}", field="model")
        if submit.HasField("sampling") != (task == "generate") or (submit.output_token_ids and task != "generate"):
            return link.Error(code=link.ERROR_CODE_FAILED, message=f"a submit to {task} has another task's fields")
        return None

    def _run(self) -> None:
        heartbeat = 0.0
        while not self._stopped:
            began = time.monotonic()
            with self._lock:
                if not self._runnable():
                    self._lock.wait(0.1)
                for key, sequence in self._runnable():
                    if self._step(sequence):
                        del self.sequences[key]
                self._flush(everyone=began > heartbeat)
            heartbeat = began + 0.3 if began > heartbeat else heartbeat
            time.sleep(max(0.0, began + self.step_seconds - time.monotonic()))

    def _runnable(self) -> list[tuple[tuple[int, int], _FakeSequence]]:
        running = itertools.islice(self.sequences.items(), 0 if self.frozen else self.info.max_num_seqs)
        return [(key, sequence) for key, sequence in running if sequence.position < self.hold_at]

    def _step(self, sequence: _FakeSequence) -> bool:
        submit, sampling = sequence.submit, sequence.submit.sampling
        output = sequence.stream.pending.outputs.add(id=submit.id)
        if submit.cache_salt == self.poison:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        if not sequence.begun:
            sequence.begun, output.cached_tokens = True, self._look_up(submit.prompt_token_ids)
            if sampling.HasField("prompt_logprobs"):
                for token in submit.prompt_token_ids[1:]:
                    output.prompt_logprobs.append(self._logprobs(token, sampling.prompt_logprobs))
        return {"generate": self._generate, "pool": self._pool}[task_of(submit)](sequence, output)

    def _pool(self, sequence: _FakeSequence, output: link.Output) -> bool:
        output.embedding.extend(_letter(sequence.start, at) / 128 for at in range(self.info.embedding_size))
        output.finish = link.FINISH_STOP
        return True

    def _generate(self, sequence: _FakeSequence, output: link.Output) -> bool:
        sampling, eos = sequence.submit.sampling, self.info.eos_token_ids
        for _ in range(min(self.tokens_per_step, sequence.limit - sequence.position)):
            if sequence.script is None:
                token = _letter(sequence.start, sequence.position)
            else:
                token = sequence.script[sequence.position] if sequence.position < len(sequence.script) else eos[0]
            sequence.position += 1
            output.token_ids.append(token)
            if sampling.HasField("logprobs"):
                output.logprobs.append(self._logprobs(token, sampling.logprobs))
            if token in sampling.stop_token_ids or (token in eos and not sampling.ignore_eos):
                output.finish = link.FINISH_STOP
                return True
        if sequence.position >= sequence.limit:
            output.finish = link.FINISH_LENGTH
        return bool(output.finish)

    def _logprobs(self, token: int, count: int) -> link.Logprobs:
        """The token has -0.5, and each id after it has 1 less than the one before."""
        ids = [(token + rank) % self.info.vocab_size for rank in range(count)]
        return link.Logprobs(logprob=-0.5, top_token_ids=ids, top_logprobs=[-0.5 - rank for rank in range(count)])

    def _look_up(self, prompt: Sequence[int]) -> int:
        size, chain, cached = self.info.block_size, 0, 0
        for end in range(size, len(prompt), size):
            chain = hash((chain, *prompt[end - size : end]))
            cached += size * (chain in self._cached_blocks)
            self._cached_blocks.add(chain)
        return cached

    def _load(self) -> link.Load:
        running = min(len(self.sequences), self.info.max_num_seqs)
        return link.Load(
            state=self.state, running=running, waiting=len(self.sequences) - running, kv_cache_usage=self.kv_cache_usage
        )

    def _flush(self, everyone: bool = False) -> None:
        for stream in self._streams:
            if everyone or stream.pending.outputs or stream.pending.admitted:
                stream.pending.load.CopyFrom(self._load())
                stream.outbox.put(stream.pending)
                stream.pending = link.ExchangeResponse()


def main() -> None:
    parser = argparse.ArgumentParser(description="A backend with no model.")
    parser.add_argument("--grpc-port", type=int, default=0)
    parser.add_argument("--files", type=Path, help="holds ModelFiles.to_bytes()")
    parser.add_argument("--step-seconds", type=float, default=0.0)
    parser.add_argument("--max-num-seqs", type=int, default=256)
    parser.add_argument("--poison", help="a cache_salt that kills this process")
    args = parser.parse_args()
    files = ModelFiles.from_bytes(args.files.read_bytes()) if args.files else None
    backend = FakeBackend(files, port=args.grpc_port, step_seconds=args.step_seconds, max_num_seqs=args.max_num_seqs)
    backend.poison = args.poison
    with backend:
        print(f"gRPC on {backend.address}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
