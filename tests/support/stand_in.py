"""A CPU that acts as a GPU does, so that the GPU's code path runs in tests.

`capture` records each torch op and Triton launch with the very tensors and numbers it was given, and
a replay repeats them without the Python around them. So, as with a CUDA graph, a rebound buffer or a
baked-in number gives a wrong result, and reading a tensor on the host during capture is an error.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenwire_backend.runtime.device import Device, MemoryInfo

_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_SYNCING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}


class Watch:
    """While active, reports each launch, and raises at anything that would make the host wait for the device."""

    def __init__(self, on_launch=lambda launch: None):
        self.on_launch = on_launch
        self.paused = False

    @contextlib.contextmanager
    def pause(self):
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    @contextlib.contextmanager
    def active(self):
        from triton.runtime.interpreter import GridExecutor

        launch = GridExecutor.__call__

        def watched_launch(executor, *args, **kwargs):
            self.on_launch(functools.partial(launch, executor, *args, **kwargs))
            with self.pause():
                launch(executor, *args, **kwargs)

        with mock.patch.object(GridExecutor, "__call__", watched_launch), _Methods(self), _Ops(self):
            yield


class _Methods(TorchFunctionMode):
    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not self.watch.paused and getattr(function, "__name__", "") in _HOST_READS:
            raise RuntimeError(f"{function.__name__} waits for the device")
        return function(*args, **kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if self.watch.paused:
            return op(*args, **kwargs)
        masks = name.startswith("index") and any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1:]))
        if name in _SYNCING_OPS or masks:
            raise RuntimeError(f"{name} waits for the device")
        result = op(*args, **kwargs)

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not new:
                    old.copy_(new)

        if not op.is_view and "empty" not in name:
            self.watch.on_launch(again)
        return result


class StandIn(Device):
    asynchronous = True

    def __init__(self, total=1 << 30, free=(1 << 30, 1 << 30), scratch=0):
        """`free` is what `memory` reports before and after the weights load."""
        super().__init__()
        self.name = "the stand-in"
        self.watch = Watch()
        self.waits = 0
        self._memory = [MemoryInfo(total, each) for each in free]
        self._scratch = scratch

    def copy_into(self, target, array):
        with self.watch.pause():
            super().copy_into(target, array)

    def download(self, *tensors):
        with self.watch.pause():
            arrays = [tensor.numpy().copy() for tensor in tensors]

        def wait():
            self.waits += 1
            return arrays

        return wait

    def capture(self, step):
        launches = []
        with Watch(launches.append).active():
            step()

        def replay():
            with self.watch.pause():
                for launch in launches:
                    launch()

        return replay

    def memory(self):
        return self._memory.pop(0) if len(self._memory) > 1 else self._memory[0]

    def scratch_bytes(self, work):
        work()
        return self._scratch


class LaunchCounter(StandIn):
    """Counts kernels, graphs and copies. It runs no Triton kernel and no graph, and every sampled token is TOKEN."""

    kind = "cuda"
    TOKEN = 50

    def __init__(self):
        super().__init__()
        self.launches = 0
        self.watch = Watch(self._launched)

    @staticmethod
    def skipping_kernels():
        from triton.runtime.interpreter import GridExecutor

        return mock.patch.object(GridExecutor, "__call__", lambda *_, **__: None)

    def count(self, work):
        before = self.launches
        with self.watch.active():
            work()
        return self.launches - before

    def upload(self, array):
        self._launched()
        return super().upload(array)

    def copy_into(self, target, array):
        self._launched()
        super().copy_into(target, array)

    def download(self, *tensors):
        self.launches += len(tensors)
        return lambda: [np.full(tensor.shape, self.TOKEN) for tensor in tensors]

    def capture(self, step):
        return self._launched

    def _launched(self, launch=None):
        self.launches += 1
