"""For a plugin's `setup.py`: compile a C kernel once per instruction set.

This module imports nothing else of ophost, so that a build can run it, or a copy of it, by path.
"""

import copy
import os
import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from setuptools import Extension

INCLUDE_DIR = Path(__file__).parent / "include"
_HEADER = INCLUDE_DIR / "ophost.h"

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Slowest first. NEON is part of the arm64 baseline. `pool.c` detects the same names.
_VARIANTS = {
    "x86_64": {
        "baseline": [],
        "avx2": _AVX2,
        "avx512": _AVX512,
        "avx512vnni": [*_AVX512, "-mavx512vnni"],
    },
    "aarch64": {"baseline": [], "dotprod": ["-march=armv8.2-a+dotprod"]},
}
_VARIANTS["arm64"] = _VARIANTS["aarch64"]


def variant_flags() -> dict[str, list[str]]:
    """Each instruction set of this architecture, slowest first, with its compiler flags."""
    return _VARIANTS.get(platform.machine(), {"baseline": []})


def compiler_flags(variant: str) -> list[str]:
    """All the flags with which a kernel is compiled for one instruction set."""
    common = ["-std=gnu11", "-O3", "-g0", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
    return [*common, f"-I{INCLUDE_DIR.resolve()}", *variant_flags()[variant]]


def c_extensions(package: str, source: str | Path, variants: bool = True) -> list["Extension"]:
    """The extensions that put `source`'s libraries in `package`, where `CLibrary` finds them."""
    from setuptools import Extension

    source = Path(source)
    root = source.parents[package.count(".")]  # a header may be anywhere in the top package
    headers = [*sorted(root.rglob("*.h")), _HEADER]
    # A universal2 Python would compile for both architectures, but a variant's flags fit only one.
    architecture = ["-arch", platform.machine()] if sys.platform == "darwin" else []
    return [
        Extension(
            f"{package}._{source.stem}_{variant}",
            [str(source)],
            depends=[str(header) for header in headers],
            extra_compile_args=[*compiler_flags(variant), *architecture],
            extra_link_args=["-pthread", "-lm", *architecture],
            py_limited_api=True,  # plain C libraries, which serve any Python
        )
        for variant in (variant_flags() if variants else ["baseline"])
    ]


def parallel_build_ext() -> type:
    """A `build_ext` command that compiles the variants on all cores."""
    from setuptools.command.build_ext import build_ext

    class ParallelBuild(build_ext):
        def finalize_options(self) -> None:
            super().finalize_options()
            self.parallel = self.parallel or os.cpu_count()

        def get_ext_filename(self, fullname: str) -> str:
            # `CLibrary` looks for this suffix. Python's own varies, from 3.15 and without the GIL.
            extension = self.ext_map.get(fullname)
            if extension and str(_HEADER) in extension.depends:
                return f"{Path(*fullname.split('.'))}.abi3.so"
            return str(super().get_ext_filename(fullname))  # type: ignore[no-untyped-call]

        def build_extension(self, extension: "Extension") -> None:
            # A folder for each, since the variants of a source share their object file's name.
            own = copy.copy(self)
            own.build_temp = str(Path(self.build_temp, extension.name))
            build_ext.build_extension(own, extension)

    return ParallelBuild


def any_python_wheel() -> type:
    """A `bdist_wheel` command that tags the wheel `py3-none-<platform>`: its C uses no Python."""
    from setuptools.command.bdist_wheel import bdist_wheel

    class AnyPythonWheel(bdist_wheel):
        def get_tag(self) -> tuple[str, str, str]:
            return "py3", "none", super().get_tag()[2]

    return AnyPythonWheel
