"""A limited number of places, such as those in a queue, shared fairly between tenants.

One tenant alone may take them all. When they are full, a tenant that holds less than an equal share is still let in,
so a flood is refused and its neighbours are not. The total then exceeds the capacity until the flood drains.
"""

from collections import Counter


class FairPlaces:
    """A tenant is a path of names, such as an API key and then a user. Only those that hold a place are remembered."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held: Counter[tuple[str, ...]] = Counter()  # by each start of a path; () is everyone
        self._num_children: Counter[tuple[str, ...]] = Counter()

    def held(self, tenant: tuple[str, ...] = ()) -> int:
        return self._held[tenant]

    def has_room(self, count: int) -> bool:
        return self._held[()] + count <= self.capacity

    def is_owed(self, tenant: tuple[str, ...], count: int) -> bool:
        """Whether the tenant, or a part of its path, would stay within its equal share."""
        share = float(self.capacity)
        for depth in range(1, len(tenant) + 1):
            path = tenant[:depth]
            share /= self._num_children[path[:-1]] + (path not in self._held)
            if self._held[path] + count <= share:
                return True
            if self._held[path] + count > 2 * share:
                return False  # a key cannot gain more than a second share by naming new users
        return False

    def take(self, tenant: tuple[str, ...]) -> None:
        for depth in range(len(tenant) + 1):
            path = tenant[:depth]
            if path and path not in self._held:
                self._num_children[path[:-1]] += 1
            self._held[path] += 1

    def give_back(self, tenant: tuple[str, ...]) -> None:
        for depth in reversed(range(len(tenant) + 1)):
            path = tenant[:depth]
            self._held[path] -= 1
            if not self._held[path]:
                del self._held[path], self._num_children[path]
                if path:
                    self._num_children[path[:-1]] -= 1
