"""Builds the CPU kernels. Without a C compiler the package still installs, and runs the reference kernels."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("kernels/tokenwire_kernels/cpu/csrc")

setup(
    ext_modules=[
        Extension(
            "tokenwire_kernels.cpu._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # The sources pick their instruction sets themselves. Batch invariance needs the compiler to
            # fuse and reorder no arithmetic, whatever CFLAGS says.
            extra_compile_args=[
                "-std=gnu11",
                "-O2",
                "-g0",
                "-fno-fast-math",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    include_package_data=False,  # MANIFEST.in is for the sdist: a wheel has no use for C sources
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
