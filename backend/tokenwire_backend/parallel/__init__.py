"""Tensor parallelism on torch.distributed.

Rank 0 is the driver: it alone schedules and samples, and it shares plain-data plans with the others.
`launch` starts or finds the ranks, `group` is how they talk, and `lifeline` ends them all when one dies.
"""

from tokenwire_backend.parallel.group import Group
from tokenwire_backend.parallel.launch import join_group

__all__ = ["Group", "join_group"]
