"""Runs a call's prompts side by side. The call is admitted as a whole, and its first failure ends all of it.

Nothing here needs closing: ending the RequestContext stops every generation and task that was started for it.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from tokenwire._common.replies import join
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.requests import CompletionCall, named_as_sent
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

Responses = AsyncIterator[pb.GenerateResponse]
Placed = tuple[int, pb.GenerateResponse]  # a message, after the place of its prompt in the call


async def start(service: Service, completion: CompletionCall, call: RequestContext) -> AsyncIterator[Placed]:
    """Returns once every prompt is admitted, so that a refusal can still be a status."""
    if len(completion.requests) == 1:
        with named_as_sent(completion.names):
            return _placed(await service.generate(completion.requests[0], call))

    async def admit(place: int, request: pb.GenerateRequest) -> Responses:
        try:
            with named_as_sent(completion.names):
                return await service.generate(request, call)
        except RequestError as error:
            raise RequestError(f"{error.message} (at prompt {place})", field=error.field, code=error.code) from None

    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for place, request in enumerate(completion.requests):
                tasks.append(group.create_task(admit(place, request)))
                await asyncio.sleep(0)  # other streams get a turn between prompts
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return _mixed([task.result() for task in tasks], call)


async def joined(responses: AsyncIterator[Placed]) -> list[pb.GenerateResponse]:
    """The whole response to each prompt."""
    pieces: dict[int, list[pb.GenerateResponse]] = {}
    async for place, response in responses:
        pieces.setdefault(place, []).append(response)
    return [join(pieces[place]) for place in sorted(pieces)]


async def _placed(responses: Responses) -> AsyncIterator[Placed]:
    async for response in responses:
        yield 0, response


async def _mixed(generations: Sequence[Responses], call: RequestContext) -> AsyncIterator[Placed]:
    # One slot, so that a slow client leaves its backlog in the generations, which merge and bound it.
    queue: asyncio.Queue[Placed | Exception | None] = asyncio.Queue(1)

    async def forward(place: int, responses: Responses) -> None:
        try:
            async for response in responses:
                await queue.put((place, response))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(forward(place, each)) for place, each in enumerate(generations)]

    def cancel() -> None:
        for task in tasks:
            task.cancel()

    call.on_end.append(cancel)
    for _ in tasks:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
