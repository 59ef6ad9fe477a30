"""What a model's layers will ask of us in each framework, from its configuration alone."""

import itertools
from collections.abc import Callable

from ..checkpoint import ModelDescription, describe, inventory
from ..checkpoint.files import PathLike
from ..spec.norm import NEEDS_WHOLE_ROWS
from .deployment import Deployment, Forecast
from .serving.policy import Unserved
from .sglang import forecast as sglang
from .vllm import forecast as vllm

# From one of `inventory.kinds`. It raises `Unserved` where the framework would keep those layers.
Poser = Callable[[ModelDescription, Deployment], Forecast]


def _alone(kind: ModelDescription, deployment: Deployment) -> Forecast:
    """Through `from_pretrained` and `shard`."""
    if deployment.tp > 1 and kind._recipe(kind.layers[0]).norm_eps is not None:
        raise Unserved(NEEDS_WHOLE_ROWS)
    shards = inventory.shards(kind, deployment.tp, deployment.ep)
    posed = (inventory.posed(kind, weights, deployment.batch_invariant) for weights in shards)
    return Forecast(kind.layers, kind.format, tuple(itertools.chain.from_iterable(posed)))


SERVERS: dict[str, Poser] = {"vllm": vllm.forecast, "sglang": sglang.forecast}
POSERS: dict[str, Poser] = {"moe_kernels": _alone, **SERVERS}
FRAMEWORKS = (*POSERS, "transformers")


def of_description(model: ModelDescription, framework: str, deployment: Deployment) -> list[Forecast]:
    def of(kind: ModelDescription) -> Forecast:
        try:
            return POSERS[framework](kind, deployment)
        except Unserved as reason:
            return Forecast(kind.layers, kind.format, refusal=str(reason))

    unread = [(layer, way) for layer, way in (model._ways or {}).items() if isinstance(way, str)]
    refused = [
        Forecast(tuple(layer for layer, way in unread if way == reason), refusal=reason)
        for reason in dict.fromkeys(way for _, way in unread)
    ]
    return sorted([*map(of, inventory.kinds(model)), *refused], key=lambda each: each.layers)


def of_model(model: PathLike, revision: str | None, framework: str, deployment: Deployment) -> list[Forecast]:
    if framework in POSERS:
        return of_description(describe(model, revision=revision), framework, deployment)
    from .transformers.outline import forecasts

    return forecasts(model, revision, deployment)
