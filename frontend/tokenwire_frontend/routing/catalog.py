"""The models that backends serve. During a rollout there are two, and each request belongs to one."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterator

from tokenwire._common.model_files import ModelFiles
from tokenwire.backend.v1 import engine_pb2
from tokenwire_frontend.core.served_model import ServedModel
from tokenwire_frontend.prompt.options import PromptOptions

log = logging.getLogger(__name__)


class CatalogEntry:
    """A served model, with what the backend that first served it said of itself."""

    def __init__(self, served: ServedModel, engine: engine_pb2.EngineInfo) -> None:
        self.served = served
        self.engine = engine
        self.info = served.model_info()
        self.files_key = _files_key(engine)
        self._names = {"", self.info.model, *self.info.aliases, *self.info.adapters}

    def answers_to(self, name: str) -> bool:
        return name in self._names

    def adapter_digest(self, name: str) -> str:
        """Empty for a name that is not an adapter's."""
        return self.engine.adapter_digests.get(name, "")


class ModelCatalog:
    """Loads each model's files once. A model is dropped when no link and no request refers to it."""

    def __init__(self, options: PromptOptions) -> None:
        self._options = options
        self._models: weakref.WeakValueDictionary[object, CatalogEntry] = weakref.WeakValueDictionary()
        self._loading: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    async def load(self, engine: engine_pb2.EngineInfo, fetch: Callable[[str], Awaitable[bytes]]) -> CatalogEntry:
        key = (_files_key(engine), engine.digest, *_adapters_key(engine))
        async with self._loading.setdefault(key, asyncio.Lock()):
            model = self._models.get(key)
            if model is None and (
                like := next((each for each in self._models.values() if each.files_key == key[0]), None)
            ):
                model = self._models[key] = CatalogEntry(await asyncio.to_thread(like.served.with_info, engine), engine)
            elif model is None:
                model = self._models[key] = await asyncio.to_thread(self._build, await fetch(engine.digest), engine)
                log.info(
                    "Model %s: context of %d tokens, digest %.12s",
                    model.info.model,
                    engine.max_model_len,
                    engine.digest,
                )
                for line in model.served.summary:
                    log.info("%s", line)
                for warning in model.served.warnings:
                    log.warning("%s", warning)
            return model

    def _build(self, files: bytes, engine: engine_pb2.EngineInfo) -> CatalogEntry:
        return CatalogEntry(ServedModel(ModelFiles.from_bytes(files), engine, self._options), engine)


def _files_key(engine: engine_pb2.EngineInfo) -> Hashable:
    """The files, and all else that requests are checked against and that no command changes."""
    files = engine.files_digest or (engine.digest, *engine.adapters)  # a release 1 backend has no `files_digest`
    return files, engine.model, engine.max_model_len, engine.vocab_size, *engine.logits_processors


def _adapters_key(engine: engine_pb2.EngineInfo) -> Iterator[Hashable]:
    for name in sorted(engine.adapters):
        templates = engine.adapter_templates.get(name)
        yield name, engine.adapter_digests.get(name), templates and frozenset(templates.by_name.items())
