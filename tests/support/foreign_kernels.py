"""The CPU kernels, with their C side built another way and run in another process: for ARM, or with emulation."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.cpu.arithmetic import FLOAT32

SOURCES = Path(__file__).parents[2] / "kernels/tokenwire_kernels/cpu/csrc"

needs_arm_tools = pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs gcc-aarch64-linux-gnu and qemu-user",
)


def build(folder, isa, compiler):
    sources = [Path(__file__).with_suffix(".c"), SOURCES / "pool.c", SOURCES / f"isa_{isa}.c", *SOURCES.glob("dot*.c")]
    flags = ["-std=gnu11", "-ffp-contract=off", "-pthread", f"-I{SOURCES}", f"-DENTRY=run_{isa}"]
    subprocess.run([*compiler, *flags, *sources, "-lm", "-o", folder / isa], check=True)
    return folder / isa


def arm_command(folder):
    return ["qemu-aarch64", "-cpu", "max", build(folder, "neon", ["aarch64-linux-gnu-gcc", "-O2", "-static"])]


def regions_of(program):
    for held in program.held.values():
        if isinstance(held, torch.Tensor):
            yield held.untyped_storage().data_ptr(), held.untyped_storage().nbytes()
        else:
            tables = (held.scaling.groups, *held.scaling.tables.values()) if held.scaling else ()
            yield from (
                (t.data_ptr(), t.nbytes) for t in (held.weight, held.scale, held.bias, *tables) if t is not None
            )


class ForeignKernels(CpuKernels):
    """Sends each op, with the memory that it names, to `command`. It cannot record."""

    def __init__(self, command, arithmetic=FLOAT32):
        super().__init__(1)
        self.arithmetic = arithmetic
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def _submit(self, program):
        regions, ops = sorted(set(regions_of(program))), b"".join(program._ops)
        send, receive = self.process.stdin.write, self.process.stdout.read
        send(struct.pack("Q", len(regions)))
        for address, size in regions:
            send(struct.pack("2Q", address, size) + ctypes.string_at(address, size))
        send(struct.pack("Q", len(ops)) + ops)
        self.process.stdin.flush()
        failure = receive(*struct.unpack("Q", receive(8)))
        for address, size in regions:
            ctypes.memmove(address, receive(size), size)
        if failure:
            raise IndexError(failure.decode())
