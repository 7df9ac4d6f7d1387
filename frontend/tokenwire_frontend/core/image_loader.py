"""Gets a chat's images ready for its prompt: their bytes, their limits, and the text that stands for each.

That text depends on an image's size in a way that only the model's processor knows, so a backend is asked, once for
each size. The frontend reads only an image's header.
"""

from collections import OrderedDict
from collections.abc import Iterator

from tokenwire._common.images import upright_size
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.core import media
from tokenwire_frontend.core.executor import SizeTieredExecutor
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.images import ChatImage, ChatImages, ImagePlace
from tokenwire_frontend.routing.catalog import CatalogEntry
from tokenwire_frontend.routing.pool import BackendPool

_REMEMBERED_SIZES = 256
_SLOW_WORK = 1 << 20  # a size for the executor: even a small file can take long to read


class ImageLoader:
    def __init__(self, pool: BackendPool, executor: SizeTieredExecutor) -> None:
        self._pool, self._options, self._offload = pool, pool.options, executor.run
        self._texts: OrderedDict[tuple[str, int, int], str] = OrderedDict()

    async def load(self, chat: pb.Chat, model: CatalogEntry, name: str) -> ChatImages:
        """Leaves out those that the model cannot be shown, and the prompt then refuses them or remarks on them."""
        if not model.engine.image_placeholder:
            return {}
        roles = model.served.image_roles(name, chat)
        wanted = await self._offload(chat.ByteSize(), lambda: list(_images_in(chat, roles)))
        limits.at_most(len(wanted), self._options.max_images, "images", "messages", "--max-images")
        images, total_bytes = {}, 0
        for place, image in wanted:
            field = f"messages[{place.message}].content"
            data = await self._bytes_of(image, field)
            total_bytes += len(data)
            limits.at_most(
                total_bytes, self._options.max_request_bytes, "bytes of images", "messages", "--max-request-bytes"
            )
            size = await self._offload(_SLOW_WORK, upright_size, data, field)
            images[place] = ChatImage(data, field, await self._text_for(size, model, field))
        return images

    async def _bytes_of(self, image: pb.Image, field: str) -> bytes:
        if not (url := image.url):
            return image.data
        if media.is_data_url(url):
            return await self._offload(len(url), media.read_data_url, url, field)
        return await media.fetch(url, self._options.allowed_media_domains, field)

    async def _text_for(self, size: tuple[int, int], model: CatalogEntry, field: str) -> str:
        key = (model.engine.digest, *size)
        if key not in self._texts:
            self._texts[key] = await self._ask_a_backend(size, model, field)
            if len(self._texts) > _REMEMBERED_SIZES:
                self._texts.popitem(last=False)
        self._texts.move_to_end(key)
        return self._texts[key]

    async def _ask_a_backend(self, size: tuple[int, int], model: CatalogEntry, field: str) -> str:
        question = engine_pb2.Command(image_text=engine_pb2.ImageSize(width=size[0], height=size[1]))
        links = (link for link in self._pool.ready if link.model and link.model.files_key == model.files_key)
        for link in sorted(links, key=lambda link: link.load):
            answer = await link.run(question)
            if isinstance(answer, str):
                return answer
            if answer.code != ErrorCode.UNAVAILABLE:
                raise RequestError(f"{field} has an image that {answer.message}", field=field, code=answer.code)
        raise RequestError("no backend is ready: try again shortly", code=ErrorCode.UNAVAILABLE)


def _images_in(chat: pb.Chat, roles: frozenset[str]) -> Iterator[tuple[ImagePlace, pb.Image]]:
    for index, message in enumerate(chat.messages):
        for at, part in enumerate(message.content_parts):
            if part.HasField("image") and message.role.lower() in roles:
                yield ImagePlace(index, at), part.image
