"""Compile every C source in the two packages; all else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import setup

# Loaded by path, as the package and its dependencies are not installed while it is being built.
build = runpy.run_path("host/ophost/build.py")

extensions = build["c_extensions"]("ophost.runtime", "host/ophost/runtime/pool.c", variants=False)
for source in sorted(Path("builtin_ops").rglob("*.c")):
    extensions += build["c_extensions"](".".join(source.parts[1:-1]), source)

setup(
    ext_modules=extensions,
    cmdclass={
        "build_ext": build["parallel_build_ext"](),
        "bdist_wheel": build["any_python_wheel"](),
    },
)
