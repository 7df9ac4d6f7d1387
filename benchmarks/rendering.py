"""What the frontend's text work costs, and whether a long conversation stalls another stream.

    python -m benchmarks.rendering [--model MODEL] [--chat-template FILE] [--messages 5000]

It loads no weights. The stall is measured through a real frontend process over a backend with no model.
"""

import argparse
import itertools
import statistics
import threading
import time
from collections.abc import Callable

import grpc

from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend
from tokenwire._common.checkpoint import locate, read_model_files
from tokenwire._common.model_files import ModelFiles
from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub
from tokenwire_frontend.core.served_model import ServedModel
from tokenwire_frontend.prompt.options import PromptOptions

_STEP_SECONDS = 0.005
_TEXT = "Message {} says that the quick brown fox jumps over the lazy dog."


def conversation(messages: int, extra: str = "") -> pb.GenerateRequest:
    turns = [
        pb.Message(role=("user", "assistant")[at % 2], content=_TEXT.format(at) + extra) for at in range(messages | 1)
    ]
    return pb.GenerateRequest(chat=pb.Chat(messages=turns))


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report_preparing(model: ServedModel, messages: int) -> None:
    def measure(count: int, extra: str) -> str:
        request = conversation(count, extra)
        seconds = median_seconds(lambda: model.prepare(request, 0), max(3, 300 // count))
        return f"{len(model.prepare(request, 0).token_ids):7} tokens {seconds * 1e3:8.2f} ms"

    eos = model.detokenizer.decode(model.info.eos_token_ids[:1])
    print(f"{'messages':>8}  {'plain':>26}  {'with control-token text':>26}")
    for count in (1, *(max(1, messages // share) for share in (100, 10, 1))):
        print(f"{count | 1:8}  {measure(count, '')}  {measure(count, eos)}")


def report_replying(model: ServedModel) -> None:
    outputs = [engine_pb2.Output(token_ids=[id]) for id in model.encoder.encode(_TEXT * 500)]

    def measure(sampling: pb.Sampling) -> float:
        prepared = model.prepare(pb.GenerateRequest(chat=conversation(1).chat, sampling=sampling), 0)

        def reply_token_by_token() -> None:
            reply = prepared.reply()
            for output in outputs:
                reply.feed(0, output)
                reply.take()

        return median_seconds(reply_token_by_token, 5) / len(outputs) * 1e6

    plain, with_stops = measure(pb.Sampling()), measure(pb.Sampling(stop=["\n\n", "User:", "the end"]))
    print(f"a token fed and taken: {plain:.1f} us, and {with_stops:.1f} us with three stop strings")


def report_stall(files: ModelFiles, flags: list[str], messages: int) -> None:
    request, arrivals, enough = conversation(messages), [], threading.Event()
    with (
        FakeBackend(files, step_seconds=_STEP_SECONDS, max_model_len=1 << 20) as engine,
        frontend(engine, *flags) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = InferenceServiceStub(channel)
        stream = stub.GenerateStream(pb.GenerateRequest(prompt="Hello"))
        next(stream)

        def listen() -> None:
            while not enough.is_set():
                next(stream)
                arrivals.append(time.perf_counter())

        listener = threading.Thread(target=listen)
        listener.start()
        time.sleep(2)
        quiet = len(arrivals)
        tokens = max(len(stub.Render(request).token_ids) for _ in range(5))
        enough.set()
        listener.join()
        stream.cancel()
    print(f"gaps in a stream whose backend steps every {_STEP_SECONDS * 1e3:g} ms:")
    for name, times in (("alone", arrivals[:quiet]), (f"beside renders of {tokens} tokens", arrivals[quiet - 1 :])):
        gaps = [(later - earlier) * 1e3 for earlier, later in itertools.pairwise(times)]
        print(f"  {name}: median {statistics.median(gaps):.1f} ms, longest {max(gaps):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template")
    parser.add_argument("--messages", type=int, default=5000, help="in the longest conversation, below 20000")
    args = parser.parse_args()
    files = read_model_files(locate(args.model))
    start = time.perf_counter()
    model = ServedModel.without_backend(args.model, files, {}, PromptOptions(chat_template=args.chat_template))
    print(f"loading the tokenizer and probing the template: {time.perf_counter() - start:.2f} s")
    report_preparing(model, args.messages)
    report_replying(model)
    report_stall(files, ["--chat-template", args.chat_template] if args.chat_template else [], args.messages)


if __name__ == "__main__":
    main()
