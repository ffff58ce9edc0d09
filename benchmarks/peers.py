"""Install each peer in an environment of its own, the first time that it is needed."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = Path(os.environ.get("OPHOST_PEERS") or ROOT / ".peers")
_TORCH = ["torch==2.14.1", "torchvision==0.29.1"]
REQUIREMENTS = {
    "MXNet": ["mxnet==1.9.1", "numpy==1.23.5"],
    "PyTorch": [*_TORCH, "numpy"],
    "ONNX Runtime": ["onnxruntime", "onnx"],
    "JAX": ["jax"],
    # In PyTorch's environment, so that both sides of that comparison have one PyTorch.
    "bridge": [*_TORCH, "-e", ROOT, "-e", ROOT / "plugins" / "ophost-torch"],
}


def python_of(peer):
    """The interpreter that has this peer, or None if it cannot be installed on this machine."""
    home = FOLDER / REQUIREMENTS[peer][0].partition("=")[0]
    python, marker = home / "bin" / "python", home / f"has {peer}"
    if not marker.exists():
        print(f"Installing {peer} in {home}", file=sys.stderr)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
        if subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS[peer]]).returncode:
            return None
        marker.touch()
    return python
