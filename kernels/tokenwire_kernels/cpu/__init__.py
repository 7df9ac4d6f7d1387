"""The tuned CPU kernels. Importing `CpuKernels` raises ImportError if the C extension was not built."""

from typing import TYPE_CHECKING

__all__ = ["CpuKernels"]

if TYPE_CHECKING:
    from tokenwire_kernels.cpu.kernels import CpuKernels
else:

    def __getattr__(name: str) -> object:
        # On first use, so that `threads` can be imported without torch or the extension.
        if name != "CpuKernels":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tokenwire_kernels.cpu.kernels import CpuKernels

        return CpuKernels
