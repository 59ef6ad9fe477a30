"""Reads a built library."""

import importlib.util
import os
import subprocess
from pathlib import Path


def sass(library):
    """Through the disassembler that Triton carries."""
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}  # it runs nvdisasm
    return subprocess.check_output([tools / "cuobjdump", "-sass", library], env=environment, text=True)
