import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """\
import numpy as np
import pytest
import ophost as mx
from ophost import autograd, collective, nd, sym
"""
JOINING = 'kv = mx.kv.create("dist_sync")\nrank, ranks = kv.rank, kv.num_workers\n'
LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


@pytest.fixture
def launch(tmp_path):
    """Runs a script in `tmp_path`, under mpiexec unless `ranks` is None."""

    def run(script, *arguments, ranks=2, fails=False, **environment):
        mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)]
        mpiexec += ["-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        done = subprocess.run(
            [*(mpiexec if ranks else []), sys.executable, script, *arguments],
            cwd=tmp_path,
            # The launcher's own limit ends every rank of a job that hangs.
            env=os.environ | LOOPBACK | {"MPIEXEC_TIMEOUT": "400"} | environment,
            capture_output=True,
            text=True,
        )
        output = done.stdout + done.stderr
        assert "TIMED OUT" not in output
        assert bool(done.returncode) == fails, output
        return output

    return run


@pytest.fixture
def on_ranks(launch, tmp_path):
    """Runs code on each rank, with `kv`, `rank` and `ranks` defined after `before`."""

    def run(code, before="", **options):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.dedent(before) + JOINING + textwrap.dedent(code))
        return launch(script, **options)

    return run
