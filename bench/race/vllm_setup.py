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
H100, H200 = "NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"


def lend_tables(folder: str, source: str, target: str, layers: str = "") -> None:
    """Copies there vLLM's tables for the `source` card that it lacks for the `target`, the same chip."""
    (package,) = importlib.util.find_spec("vllm").submodule_search_locations
    tables = Path(package, "model_executor/layers/fused_moe/configs")
    for table in tables.glob(f"{layers}*{source}[,.]*"):
        if not (tables / (name := table.name.replace(source, target))).exists():
            shutil.copyfile(table, Path(folder, name))


def tuning_tables() -> str:
    """A folder in which vLLM's H200 tables stand in for those it lacks for the H100."""
    lend_tables(folder := tempfile.mkdtemp(), H200, H100)
    return folder
