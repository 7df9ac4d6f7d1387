"""Runs a request's prompts side by side. The request is admitted as a whole, and its first failure ends all of it.

Nothing here needs closing: ending the RequestContext stops every generation and task that was started for it.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from tokenwire._common.replies import join
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.requests import CompletionRequest, named_as_sent
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service
from tokenwire_frontend.prompt.limits import at_most

ResponseIterator = AsyncIterator[pb.GenerateResponse]
IndexedResponse = tuple[int, pb.GenerateResponse]  # with the index of its prompt


async def start(service: Service, completion: CompletionRequest, ctx: RequestContext) -> AsyncIterator[IndexedResponse]:
    """Returns once every prompt is admitted, so that a refusal can still be a status."""
    if len(completion.requests) == 1:
        with named_as_sent(completion.names):
            return _indexed(await service.generate(completion.requests[0], ctx))

    field, what = ("messages", "conversations") if completion.is_chat else ("prompt", "prompts")
    with named_as_sent(completion.names):
        at_most(len(completion.requests), service.options.max_prompts, what, field, "--max-prompts")
    ctx.is_bulk = True

    async def admit(index: int, request: pb.GenerateRequest) -> ResponseIterator:
        try:
            with named_as_sent(completion.names):
                return await service.generate(request, ctx)
        except RequestError as error:
            message = f"{error.message} (at {'conversation' if completion.is_chat else 'prompt'} {index})"
            raise RequestError(message, field=error.field, code=error.code, retry_after=error.retry_after) from None

    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for index, request in enumerate(completion.requests):
                tasks.append(group.create_task(admit(index, request)))
                await asyncio.sleep(0)  # other streams get a turn between prompts
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return _interleaved([task.result() for task in tasks], ctx)


async def joined(responses: AsyncIterator[IndexedResponse]) -> list[pb.GenerateResponse]:
    """The whole response to each prompt."""
    pieces: dict[int, list[pb.GenerateResponse]] = {}
    async for index, response in responses:
        pieces.setdefault(index, []).append(response)
    return [join(pieces[index]) for index in sorted(pieces)]


async def _indexed(responses: ResponseIterator) -> AsyncIterator[IndexedResponse]:
    async for response in responses:
        yield 0, response


async def _interleaved(generations: Sequence[ResponseIterator], ctx: RequestContext) -> AsyncIterator[IndexedResponse]:
    # One slot, so that a slow client leaves its backlog in the generations, which merge and bound it.
    queue: asyncio.Queue[IndexedResponse | Exception | None] = asyncio.Queue(1)

    async def forward(index: int, responses: ResponseIterator) -> None:
        try:
            async for response in responses:
                await queue.put((index, response))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(forward(index, each)) for index, each in enumerate(generations)]

    def cancel() -> None:
        for task in tasks:
            task.cancel()

    ctx.on_end.append(cancel)
    for _ in tasks:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
