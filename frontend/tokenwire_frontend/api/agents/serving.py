"""Runs an AgentRequest on the service, and answers with its writer's events or whole reply."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager

from starlette.responses import Response

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents.request import AgentRequest
from tokenwire_frontend.api.agents.transcript import Json
from tokenwire_frontend.api.agents.writer import BlockWriter
from tokenwire_frontend.api.http_responses import event, event_stream, json_response
from tokenwire_frontend.api.openai.replies import transfer_fields
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.response_stream import ResponseStream
from tokenwire_frontend.core.service import Service

KEEP_ALIVE_SECONDS = 10.0


async def generate(service: Service, writer: BlockWriter, ctx: RequestContext) -> Response:
    agent = writer.agent
    if agent.fields.stream:
        agent.request.sampling.continuous_usage_stats = True  # a stream's first event may hold the prompt's size
    with _running(agent, ctx):
        stream = await service.generate(agent.request, ctx)
        if agent.fields.stream:
            return event_stream(stream_events(service, writer, stream, ctx))
        responses = [response async for response in stream]
    size = sum(response.ByteSize() for response in responses)
    return await service.offload(size, lambda: json_response(writer.reply(responses) | transfer_fields(responses[0])))


async def render(service: Service, agent: AgentRequest, ctx: RequestContext) -> pb.RenderResponse:
    with _running(agent, ctx):
        response = await service.render(agent.request, ctx)
    for note in response.notes:
        note.CopyFrom(agent.note_as_sent(note))
    return response


async def count_tokens(service: Service, agent: AgentRequest, ctx: RequestContext) -> int:
    """Counts past the context's length, since agents ask in order to learn whether a conversation fits."""
    given = agent.request
    request = pb.TokenizeRequest(
        model=given.model, chat=given.chat, notes=given.notes, add_special_tokens=agent.fields.add_special_tokens
    )
    with _running(agent, ctx):
        return len((await service.tokenize(request, ctx)).token_ids)


async def stream_events(
    service: Service, writer: BlockWriter, stream: ResponseStream, ctx: RequestContext
) -> AsyncIterator[bytes]:
    """Agents give up on a silent stream, and a long prompt or hidden reasoning can take minutes."""
    clock = asyncio.get_running_loop().time
    last_write, size = clock(), 0
    try:
        while True:
            try:
                async with asyncio.timeout_at(last_write + KEEP_ALIVE_SECONDS):
                    response = await anext(stream, None)
            except TimeoutError:
                events = writer.keep_alive
            else:
                if response is None:
                    break
                size += response.ByteSize()
                events = await service.offload(response.ByteSize(), _encode, writer.feed(response))
            if events:
                yield events
                last_write = clock()
        yield await service.offload(size, _encode, writer.end())
    except Exception as raised:
        yield _encode(writer.fail(ctx.request_id, writer.agent.as_sent(ctx.explain(raised))))


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\n%b" % (each["type"].encode(), event(each)) for each in events)


@contextmanager
def _running(agent: AgentRequest, ctx: RequestContext) -> Iterator[None]:
    ctx.offer_id(agent.fields.request_id)
    try:
        yield
    except RequestError as error:
        raise agent.as_sent(error) from None
