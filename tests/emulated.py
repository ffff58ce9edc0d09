"""Cross-compile the C for arm64, and run the operators' tests on it under QEMU.

It needs Debian's gcc-aarch64-linux-gnu and qemu-user, and an arm64 Python that has ophost's
dependencies, pytest and hypothesis. docs/platforms.md shows how to get one.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from ophost.build import compiler_flags, variant_flags

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "arm64"
# The default CPU has SVE and pointer authentication, which are very slow to emulate.
EMULATOR = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]


def build(source, variant, flags):
    target = BUILD / f"_{source.stem}_{variant}.abi3.so"
    command = ["aarch64-linux-gnu-gcc", *flags, "-shared", "-fPIC", source, "-o", target, "-lm"]
    subprocess.run(command, check=True)


def build_all():
    with mock.patch("platform.machine", return_value="aarch64"):
        flags = {variant: compiler_flags(variant) for variant in variant_flags()}
    sources = sorted((ROOT / "builtin_ops").rglob("*.c"))
    jobs = [(source, *each) for each in flags.items() for source in sources]
    jobs.append((ROOT / "host/ophost/runtime/pool.c", "baseline", flags["baseline"]))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda job: build(*job), jobs))


def declare_entry_points():
    """Let the other Python find the built-in operators without installing the checkout."""
    families = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = "".join(f"{name} = {module}\n" for name, module in families["ophost"].items())
    folder = BUILD / "ophost-0.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: ophost\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[ophost]\n{lines}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("python", type=Path, help="the arm64 interpreter")
    parser.add_argument("--no-build", action="store_true", help="reuse the last run's libraries")
    options, for_pytest = parser.parse_known_args()
    declare_entry_points()
    if not options.no_build:
        build_all()
    settings = {
        "OPHOST_C_DIR": str(BUILD),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "host", ROOT / "builtin_ops", BUILD])),
        "NUMBA_CACHE_DIR": str(BUILD / "numba"),
    }
    python = options.python.absolute()
    command = [*EMULATOR, python, "-m", "pytest", "-q", *(for_pytest or ["tests/ops"])]
    return subprocess.run(command, cwd=ROOT, env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main())
