"""Each row's limit on this machine, timed like a library: see limits.c."""

import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np

import ophost
import with_mx
from ophost.build import compiler_flags


@functools.cache
def _library(folder):
    source = Path(shutil.copy(Path(__file__).with_suffix(".c"), folder))
    variant = ophost.current_instruction_set()
    target = source.with_name(f"_limits_{variant}.abi3.so")
    flags = ["-shared", "-fPIC", *compiler_flags(variant)]
    subprocess.run(["cc", *flags, source, "-o", target], check=True)
    return ophost.CLibrary(source)


def _aligned(nbytes):
    return np.from_dlpack(ophost.nd.ones(nbytes // 4 + 64 * 1024))


def forms(row, library, folder):
    if row.group in ("calls", "small", "networks"):
        return
    machine, inputs = _library(folder), row.inputs()
    _, run, _ = next(with_mx.forms(row, "ophost", folder))
    result = run()
    outputs = result if isinstance(result, list) else [result]
    read = 0 if row.op == "MultiBoxPrior" else sum(x.nbytes for x in inputs)
    written = sum(x.asnumpy().nbytes for x in outputs)
    if row.wrt:  # a head gradient is read, and the inputs' gradients are written
        read, written = read + written, written + sum(inputs[index].nbytes for index in row.wrt)
    source, target = _aligned(read), _aligned(written)
    yield "memory", lambda: machine.move(source, read, target, written), lambda _: []
    if row.flops:
        yield "FMA", lambda: machine.multiply_add(int(row.flops)), lambda _: []
