"""One of two ranks that share a vLLM layer. Usage: RANK FOLDER_TO_MEET_IN RESULT"""

import json
import sys
from pathlib import Path

import oracle
import vllm_rig
from expert_checkpoints import KINDS, TOP_K, Checkpoint, inputs

from moe_kernels import Routing

# (kind, intermediate size, what a rank holds of it). At 384, the ranks meet inside an fp8 block, which is
# refined or padded. At 160, gpt-oss's ranks get 96 and 64 columns.
UNEVEN = [("fp8-block", 384, 192), ("ct-fp8-block", 384, 256), ("gpt-oss", 160, 128)]


def run(checkpoint, split, fused):
    layer = vllm_rig.Layer(checkpoint, vllm_rig.engine_config(2, split == "ep", fused_routing=fused))
    x, logits = inputs(9)
    return {
        "error": oracle.error(layer(x, logits), checkpoint.moe(x, logits, Routing(TOP_K))),
        "backend": layer.method.served.backend,
        "fused": layer.moe.is_monolithic,
        "w2": layer.method.served.weights(layer.experts)[1].shape,
    }


if __name__ == "__main__":
    rank, store, result = sys.argv[1:]
    vllm_rig.start(2, int(rank), store)
    cases = {
        f"{kind} {split} {fused}": run(Checkpoint(kind), split, fused)
        for kind in KINDS
        for split in ("tp", "ep")
        for fused in (True, False)
    }
    cases |= {
        f"{kind} {size}": run(Checkpoint(kind, intermediate=size), "tp", True) for kind, size, _ in UNEVEN
    }
    Path(result).write_text(json.dumps(cases))
