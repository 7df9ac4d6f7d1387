"""What goes wrong around a GPU: a driver that torch cannot use, a rank that lags, and a user's processor."""

import functools
from pathlib import Path

import pytest
import torch

from tests.support.engines import request
from tests.support.toy_engine import KERNELS, Overlapping
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.models import read_config
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.runtime import device
from tokenwire_backend.runtime.gpu_driver import why_no_gpu
from tokenwire_backend.runtime.inspection import inspect_model
from tokenwire_backend.runtime.worker import start_worker
from tokenwire_backend.sampling.custom import CustomProcessor
from tokenwire_backend.sampling.sampler import Sampler
from tokenwire_backend.sampling.tensors import pack_sampling

CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024\n"
OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release Build\nGCC version: 12.3.0\n"


def machine(root, driver, has_device=True):
    for name, text in {"proc/driver/nvidia/version": driver, "dev/nvidia0": has_device and "a device"}.items():
        if text:
            (root / name).parent.mkdir(parents=True)
            (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("cuda", "driver", "has_device", "visible", "expected"),
    [
        ("13.0", CLOSED_DRIVER, True, None, "CUDA 13.0, which needs driver 580 or later, and this one is 550.54.15"),
        (None, OPEN_DRIVER, True, None, "this build of torch has no CUDA"),
        ("13.0", OPEN_DRIVER, True, "", "CUDA_VISIBLE_DEVICES is ''"),
        ("12.6", CLOSED_DRIVER, False, None, "give this container a GPU"),
        ("13.0", OPEN_DRIVER, True, None, "CUDA 13.0 cannot start on driver 580.65.06"),
        ("13.0", None, True, None, "driver of unknown version"),
    ],
)
def test_the_reason_for_an_unused_gpu(tmp_path, monkeypatch, cuda, driver, has_device, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert expected in why_no_gpu(cuda, machine(tmp_path, driver, has_device))


def test_a_machine_without_a_gpu_gets_no_reason(tmp_path):
    assert why_no_gpu("13.0", tmp_path) is why_no_gpu(None, tmp_path) is None


def test_start_up_and_inspect_say_why_the_gpu_is_not_used(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "why_no_gpu", functools.partial(why_no_gpu, root=machine(tmp_path, CLOSED_DRIVER)))
    build_backend(EngineOptions(model=tiny, device="cpu"))
    assert "GPU" not in caplog.text
    build_backend(EngineOptions(model=tiny))
    assert "runs on the CPU, because torch is built for CUDA 13.0, which needs driver 580" in caplog.text
    assert any("needs driver 580" in note for note in inspect_model(EngineOptions(model=tiny)).notes)
    with pytest.raises(SetupError, match=r"--device cuda needs a GPU, but .* needs driver 580"):
        build_backend(EngineOptions(model=tiny, device="cuda"))


def test_ranks_meet_on_the_host_before_their_first_collective_on_the_device(tiny):
    class ReachedTheDevice(Exception):
        pass

    class Group(TensorParallelGroup):
        size, meetings = 2, 0

        def all_reduce_min(self, value):
            self.meetings += 1
            return value

        def all_reduce(self, *_):
            raise ReachedTheDevice

    class Profiled(Overlapping):
        def scratch_bytes(self, work):
            work()

    group, folder = Group(), Path(tiny)
    with pytest.raises(ReachedTheDevice):
        start_worker(EngineOptions(kernels="reference"), read_config(folder), folder, Profiled(), group)
    assert group.meetings == 1


class OnCard(torch.Tensor):
    """Stands for a GPU's tensor: an index out of range spoils the context, and no handler can undo that."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        try:
            return super().__torch_function__(function, types, args, kwargs)
        except IndexError:
            pytest.fail("a device-side assert ended the backend")


class Ban(LogitsProcessor):
    def __init__(self, token):
        self.token = token

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        assert isinstance(logits, OnCard) == self.on_device
        logits[torch.tensor([self.token])] = -torch.inf
        return logits


class BanTheBestOnDevice(LogitsProcessor):
    on_device = True

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        assert isinstance(logits, OnCard)
        return logits.masked_fill(logits == logits.max(), -torch.inf)


class KeepsItsOwnTensors(LogitsProcessor):
    def __call__(self, prompt_token_ids, output_token_ids, logits):
        if not isinstance(logits, OnCard):
            raise RuntimeError("Expected all tensors to be on the same device, but found at least two devices")
        return -logits


def test_a_users_processor_cannot_fault_the_device_unless_it_asks_to_run_there():
    def chunk(*processors):
        sequence = Sequence(request(0, [1]), max_len=9, stop_ids=frozenset())
        sequence.packed_sampling = pack_sampling(sequence.params)
        sequence.processors = [CustomProcessor(kind, arguments, [1]) for kind, arguments in processors]
        return ScheduledChunk(sequence, 0, 1, samples=True)

    last, outside, best = (Ban, '{"token": 7}'), (Ban, '{"token": 99}'), (BanTheBestOnDevice, "")
    chunks = [
        chunk(),
        chunk(last),
        chunk(outside),
        chunk(last, best),
        chunk(best, last),
        chunk((KeepsItsOwnTensors, ""), (Ban, '{"token": 0}')),
    ]
    samples = Sampler(KERNELS, Overlapping(), 8).sample(torch.arange(8.0).repeat(6, 1).as_subclass(OnCard), chunks)
    assert samples.wait() == [7, 6, -1, 5, 6, 1] and KeepsItsOwnTensors.on_device
    assert "Ban failed: IndexError" in samples.failure(2)
