"""Tensor, expert and pipeline parallelism on torch.distributed.

Rank 0 is the driver: it alone schedules and samples, and it sends each step to the others, the followers.
Consecutive ranks form a stage. Stages count down as ranks count up, so the driver is in the last one.
`launch` starts or finds the ranks, `group` holds the collectives, and `monitor` ends them all when one dies.
"""

from tokenwire_backend.parallel.group import TensorParallelGroup
from tokenwire_backend.parallel.launch import join_group

__all__ = ["TensorParallelGroup", "join_group"]
