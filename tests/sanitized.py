"""Run the hostile-input tests with numba's bounds checks on and the C under AddressSanitizer."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ophost
from ophost.build import compiler_flags

ROOT = Path(__file__).parent.parent
TESTS = [
    "tests/ops/test_large_arrays.py",
    "tests/ops/test_softmax.py",
    "tests/hostile",
    "tests/ops/test_windows.py",
]
COMPILER = os.environ.get("CC", "gcc")


def build(source, variant, folder):
    target = Path(folder, f"_{source.stem}_{variant}.abi3.so")
    flags = [*compiler_flags(variant), "-O1", "-g", "-fsanitize=address", "-shared", "-fPIC"]
    subprocess.run([COMPILER, *flags, source, "-o", target, "-lm"], check=True)


def main():
    sources = sorted((ROOT / "builtin_ops").rglob("*.c"))
    jobs = [(source, variant) for source in sources for variant in ophost.instruction_sets()]
    jobs.append((ROOT / "host/ophost/runtime/pool.c", "baseline"))
    # SciPy throws C++ exceptions, which the sanitizer can follow only if it sees their library.
    asked = ([COMPILER, f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so.6"))
    runtimes = [subprocess.check_output(command, text=True).strip() for command in asked]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda job: build(*job, folder), jobs))
        settings = {
            "OPHOST_C_DIR": folder,
            "LD_PRELOAD": " ".join(runtimes),
            # Python itself leaks at exit, and some tests ask for more memory than there is.
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
            "NUMBA_BOUNDSCHECK": "1",
            "NUMBA_CACHE_DIR": str(ROOT / "build" / "bounds-checked"),
        }
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", *TESTS, *sys.argv[1:]]
        return subprocess.run(command, cwd=ROOT, env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main())
