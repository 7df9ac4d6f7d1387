"""A subscriber that follows the cache events knows which prefixes the backend holds."""

import asyncio

import msgspec
import pytest
import zmq
import zmq.asyncio

from tests.support.blocks import local_server, request_for
from tokenwire.backend.v1 import engine_pb2

TOPIC = "kv@10.0.0.7@tiny"


class Index:
    """As a router keeps it: each block's tokens from the start of its prompt."""

    def __init__(self):
        self.prefixes, self.numbers = {}, []

    def apply(self, message):
        topic, number, payload = message
        assert topic.decode() == TOPIC
        self.numbers.append(int.from_bytes(number))
        _, events, rank = msgspec.msgpack.decode(payload)
        assert rank == 0
        for kind, *fields in events:
            if kind == "BlockStored":
                hashes, parent, tokens, size, *rest = fields
                assert rest == [None, "GPU", None] and len(tokens) == size * len(hashes)
                before = self.prefixes[parent] if parent else []
                self.prefixes |= {each: before + tokens[: size * count] for count, each in enumerate(hashes, 1)}
            elif kind == "BlockRemoved":
                for each in fields[0]:
                    del self.prefixes[each]
            else:
                assert kind == "AllBlocksCleared"
                self.prefixes.clear()

    def longest(self, request):
        tokens = list(request.token_ids.ids)[:-1]
        return max((len(each) for each in self.prefixes.values() if tokens[: len(each)] == each), default=0)


@pytest.fixture
def sockets():
    context, opened = zmq.asyncio.Context(), []
    yield lambda kind: opened.append(context.socket(kind)) or opened[-1]
    context.destroy(linger=0)


async def replayed(socket):
    await socket.send_multipart([b"", bytes(8)])
    messages = []
    while (message := (await socket.recv_multipart())[1:])[1] != b"\xff" * 8:
        messages.append(message)
    return messages


@pytest.mark.parametrize("offloading", [0, 0.01])
async def test_the_events_follow_the_cache(tiny_folder, sockets, tmp_path_factory, offloading):
    subscriber, replays, index = sockets(zmq.SUB), sockets(zmq.DEALER), Index()
    port = subscriber.bind_to_random_port("tcp://127.0.0.1")  # as llm-d, which the servers connect to
    subscriber.subscribe("kv@")
    replays.connect(replay_endpoint := f"ipc://{tmp_path_factory.mktemp('zmq')}/replay")
    config = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{port}"}
    config |= {"topic": TOPIC, "replay_endpoint": replay_endpoint}
    settings = {"num_gpu_blocks_override": 16, "max_model_len": 200, "enable_admin_api": True}

    async def catch_up():
        """Until the index has as many blocks as the cache, and no message is left."""
        while await subscriber.poll(100) or len(index.prefixes) != len(pool._hash_of):
            message = await asyncio.wait_for(subscriber.recv_multipart(), 60)
            index.apply(message)

    async with local_server(tiny_folder, kv_events_config=config, kv_offloading_size=offloading, **settings) as server:
        pool, (link,) = server.backend.engine.scheduler.cache.pool, server.service._pool.ready
        while not await subscriber.poll(100):  # a subscription takes a moment to reach the publisher
            await link.run(engine_pb2.Command(reset_prefix_cache=True))
        for seed, length in [(1, 100), (1, 150), (2, 120), (1, 150), (3, 190), (2, 60), (3, 190)]:
            await catch_up()
            expected = index.longest(request := request_for(seed, length))
            restored = server.mover.restored_tokens["store"]
            reply = await server.generate(request)
            assert reply.usage.cached_tokens - (server.mover.restored_tokens["store"] - restored) == expected
        await catch_up()
        assert index.numbers == list(range(index.numbers[0], index.numbers[-1] + 1))

        await link.run(engine_pb2.Command(reset_prefix_cache=True))
        await catch_up()
        await server.generate(request_for(4, salt="private"))
        late = Index()
        for message in await replayed(replays):
            late.apply(message)
        assert late.numbers == list(range(index.numbers[-1] + 1)) and late.prefixes == index.prefixes == {}
