"""What vLLM needs to run offline in one process, and at its best."""

import importlib.util
import shutil
import tempfile
from pathlib import Path

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
}


def tuning_tables() -> str:
    """A folder in which vLLM's H200 tables stand in for those it lacks for the H100, the same chip."""
    (package,) = importlib.util.find_spec("vllm").submodule_search_locations
    tables, folder = Path(package, "model_executor/layers/fused_moe/configs"), tempfile.mkdtemp()
    for table in tables.glob("*NVIDIA_H200[,.]*"):
        name = table.name.replace("NVIDIA_H200", "NVIDIA_H100_80GB_HBM3")
        if not (tables / name).exists():
            shutil.copyfile(table, Path(folder, name))
    return folder
