"""The adapters that requests may name. Any thread may look one up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from tokenwire_backend.weights.loaded_adapter import LoadedAdapter


class AdapterRegistry:
    def __init__(self, adapters: Iterable[LoadedAdapter] = ()) -> None:
        self.by_name = {adapter.name: adapter for adapter in adapters}
        self._retired: WeakValueDictionary[str, LoadedAdapter] = WeakValueDictionary()  # by digest

    def find(self, name: str, digest: str = "") -> LoadedAdapter | None:
        """With `digest`, it also finds an adapter that was unloaded or replaced, while anything still refers to it."""
        adapter = self.by_name.get(name)
        return adapter if not digest or (adapter and adapter.digest == digest) else self._retired.get(digest)

    def add(self, adapter: LoadedAdapter) -> LoadedAdapter | None:
        """Returns the adapter that had the name."""
        replaced = self._retire(adapter.name)
        self.by_name[adapter.name] = adapter
        return replaced

    def remove(self, name: str) -> LoadedAdapter | None:
        removed = self._retire(name)
        self.by_name.pop(name, None)
        return removed

    def _retire(self, name: str) -> LoadedAdapter | None:
        if adapter := self.by_name.get(name):
            self._retired[adapter.digest] = adapter
        return adapter
