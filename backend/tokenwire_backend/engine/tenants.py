"""Fair shares between tenants, by tokens served. A tenant is an API key and, beneath it, a user.

This is start-time fair queueing. The tenant that has been served the fewest tokens goes next. One that starts to wait
is first raised to the count of the last tenant picked, so time spent idle earns no credit. An account exists only
while its tenant has a sequence in the engine.
"""

from dataclasses import dataclass, field

from tokenwire_backend.engine.request import Tenant


@dataclass(eq=False, slots=True)
class Account:
    """The root has an account for each API key beneath it, and a key has one for each of its users."""

    name: str = ""
    parent: "Account | None" = None
    children: dict[str, "Account"] = field(default_factory=dict)
    served: int = 0
    last_picked: int = 0  # what the last child to be picked had been served at that moment
    num_sequences: int = 0
    num_waiting: int = 0

    def path(self) -> list["Account"]:
        """The accounts from the key's down to this one."""
        return [*self.parent.path(), self] if self.parent else []

    def open(self, tenant: Tenant) -> "Account":
        """On the root: counts a new sequence, and returns its user's account."""
        account = self
        for name in tenant:
            account = account.children.get(name) or account.children.setdefault(name, Account(name, account))
            account.num_sequences += 1
        return account

    def close(self) -> None:
        """Counts one of the user's sequences as gone."""
        for account in self.path():
            account.num_sequences -= 1
            if account.parent and not account.num_sequences:
                del account.parent.children[account.name]

    def start_waiting(self) -> None:
        for account in self.path():
            if account.parent and not account.num_waiting:
                account.served = max(account.served, account.parent.last_picked)
            account.num_waiting += 1

    def stop_waiting(self, *, picked: bool) -> None:
        for account in self.path():
            account.num_waiting -= 1
            if account.parent and picked:
                account.parent.last_picked = account.served

    def charge(self, tokens: int) -> None:
        """Counts tokens served to a user, and so to its key."""
        self.served += tokens
        if self.parent:
            self.parent.served += tokens
