"""Which of a folder's safetensors files hold its weights, judged by their names."""

import re
from collections import defaultdict
from collections.abc import Collection

_SHARD = re.compile(r"(?P<stem>[^/]+?)-\d+-of-(?P<count>\d+)\.safetensors")


def choose_weight_files(names: Collection[str], stem: str, indexed: Collection[str] = ()) -> list[str]:
    """The single file; else the `indexed` files, if all are there; else the one complete set of numbered shards.

    Tools that convert or merge a model often leave out its index, or leave the old one behind.
    """
    if f"{stem}.safetensors" in names:
        return [f"{stem}.safetensors"]
    if indexed and all(name in names for name in indexed):
        return sorted(set(indexed))
    by_count = defaultdict(list)
    for name in sorted(names):
        if (shard := _SHARD.fullmatch(name)) and shard["stem"] in (stem, f"{stem}.safetensors"):
            by_count[int(shard["count"])].append(name)
    complete = [shards for count, shards in by_count.items() if len(shards) >= count]
    return complete[0] if len(complete) == 1 else []
