"""Returns the experts that Transformers expanded from a quantised checkpoint to the form in its files."""

import dataclasses
import functools
import logging
import re
from typing import Any

import torch

from ...checkpoint import CheckpointError
from ...checkpoint.files import ModelFiles
from ...checkpoint.pretrained import Checkpoint
from ...checkpoint.shards import ModelTensors
from ...common.checks import FLOATS
from ...formats import FORMATS
from ...spec.weights import ExpertWeights, decode
from .compute import Pair
from .modules import Unserved

UNSCALED = (
    "seems to lack its NVFP4 global scales, which Transformers drops from compressed-tensors experts; "
    "without them the model's results are wrong"
)
UNFILLED = (
    "holds floats in a GPTQ or AWQ model; if its files have these experts quantised, "
    "Transformers has started them at random, and the model's results are wrong"
)
_FILLED = "was left at random by Transformers, so is read from its checkpoint"
_DIFFERS = (
    "differs from its quantised checkpoint, so that is not used; "
    "unless it was changed on purpose, Transformers has not read it right"
)
_logger = logging.getLogger(__name__)
# By Transformers' loaders. fp8 stays expanded, as restoring it would round the activations too.
_EXPANDED = [name for name, f in FORMATS.items() if f.is_quantized and f.default_precision == "16bit"]
# What files call the parts of w13, and w2. A wrong guess fails the comparison with the loaded values.
_PROJECTIONS = (
    (("gate_proj", "up_proj"), ("down_proj",)),
    (("w1", "w3"), ("w2",)),
    (("up_proj",), ("down_proj",)),
)


def _stack_of(module: Any) -> torch.Tensor | None:
    stack = getattr(module, "down_proj", None)
    return stack if isinstance(stack, torch.Tensor) and stack.dtype in FLOATS and stack.dim() == 3 else None


def _is_readable(stack: torch.Tensor) -> bool:
    return type(stack.data) is torch.Tensor and not stack.is_meta


def _is_unscaled(matrix: torch.Tensor) -> bool:
    """A global scale stretches the block scales up to 448, and so the values up to 2688."""
    return bool(matrix.abs().max() > 100 and (matrix.abs() < 1).float().mean() > 0.01)


def looks_unscaled(experts: Any) -> bool:
    """By the values alone, which still tell when the files and the configuration are gone."""
    stack = _stack_of(experts)
    return stack is not None and _is_readable(stack) and _is_unscaled(stack[0])


def _is_gptq_or_awq(config: Any) -> bool:
    """Their quantisers replace `nn.Linear`s, so Transformers finds no tensors for stacked experts."""
    declared = getattr(config, "quantization_config", None)
    method = (
        declared.get("quant_method")
        if isinstance(declared, dict)
        else getattr(declared, "quant_method", None)
    )
    return method in ("gptq", "awq")


def may_be_unfilled(config: Any, experts: Any) -> bool:
    return _is_gptq_or_awq(config) and _stack_of(experts) is not None


def _is_unrelated(packed: ExpertWeights, loaded: ExpertWeights) -> bool:
    """Tuning or a merged adapter would leave them alike."""
    if packed.shape != loaded.shape:
        return False
    return (
        not torch.cosine_similarity(decode(packed, 0).flatten(), loaded.data[0].float().flatten(), 0) > 0.25
    )


def _same_values(packed: ExpertWeights, loaded: ExpertWeights) -> bool:
    """False if the weights were changed after loading, as by merging an adapter."""
    if len({(each.shape, each.interleaved, each.bias is None) for each in (packed, loaded)}) > 1:
        return False
    if packed.bias is not None and loaded.bias is not None and (packed.bias != loaded.bias).any():
        return False
    readings = [packed]
    if packed.global_scale is not None:  # Transformers loses those of compressed-tensors' experts
        readings.append(dataclasses.replace(packed, global_scale=torch.ones_like(packed.global_scale)))
    # Loaders decode in bf16. Zeros must match exactly, and those show even a slight change.
    return any(
        all(
            torch.allclose(decode(reading, expert), matrix.float(), rtol=2**-6, atol=1e-7)
            for expert, matrix in enumerate(loaded.data)
        )
        for reading in readings
    )


def _read_nvfp4(
    tensors: ModelTensors, root: str, parts: tuple[str, ...], like: ExpertWeights
) -> ExpertWeights:
    def stack(suffix: str) -> torch.Tensor:
        rows = (
            torch.cat([torch.atleast_1d(tensors[f"{root}{expert}.{part}.{suffix}"].read()) for part in parts])
            for expert in range(like.shape[0])
        )
        return torch.stack([row.to(like.device) for row in rows])

    global_scale = 1 / stack("weight_global_scale").float().squeeze(1)  # the file's divides
    return ExpertWeights.nvfp4(stack("weight_packed"), stack("weight_scale"), global_scale)


def _layer_number(name: str) -> int:
    if "talker" in name.split("."):  # Qwen's Omni models, whose thinker has layers of the same numbers
        raise Unserved("only the thinker's layers can be looked up in the checkpoint")
    if (number := re.search(r"layers\.(\d+)\.", name)) is None:
        raise Unserved("its name has no layer number to look up in the checkpoint")
    return int(number[1])


class Source:
    """The files that a model came from, and what there is to tell about each layer's use of them."""

    def __init__(self, config: Any) -> None:
        self._origin = getattr(config, "name_or_path", ""), getattr(config, "_commit_hash", None)
        self._declares_nvfp4 = "tensor_group" in str(getattr(config, "quantization_config", None))
        self._unfilled = _is_gptq_or_awq(config)
        self._checkpoint, self._obstacle = None, "it holds no packed experts"
        self.restored: set[str] = set()
        self.notes: dict[str, list[str]] = {}
        try:
            checkpoint = Checkpoint(*self._origin)
            if self._unfilled or any(each.traits.name in _EXPANDED for each in checkpoint.model._schemes):
                self._checkpoint = checkpoint
        except CheckpointError as error:  # usual for another family, or a model made from a configuration
            self._obstacle = str(error)
            _logger.info("convert does not use the model's checkpoint: %s", error)

    @functools.cached_property
    def _tensors(self) -> ModelTensors:
        return ModelTensors(ModelFiles(*self._origin))

    def note(self, name: str, text: str) -> None:
        self.notes.setdefault(text, []).append(name)

    def may_be_unscaled(self, experts: Any) -> bool:
        stack = _stack_of(experts)
        return stack is not None and (_is_unscaled(stack[0]) if _is_readable(stack) else self._declares_nvfp4)

    def experts(self, name: str, device: torch.device, dtype: torch.dtype) -> Pair:
        try:
            if self._checkpoint is None:
                raise CheckpointError(self._obstacle)
            return self._checkpoint.experts(_layer_number(name), device, dtype)
        except CheckpointError as error:
            raise Unserved(f"its quantised checkpoint cannot be read: {error}") from error

    def _nvfp4(self, name: str, loaded: Pair) -> list[Pair]:
        """In any family, each set of compressed-tensors experts in the files under this layer's number."""
        root = rf"(?:.*\.)?layers\.{_layer_number(name)}\.(?:.*\.)?experts\."
        pattern = re.compile(rf"({root})0\.(\w+)\.weight_global_scale")
        found: dict[str, set[str]] = {}
        try:
            read = functools.partial(_read_nvfp4, self._tensors)
            for match in filter(None, map(pattern.fullmatch, self._tensors.under(""))):
                found.setdefault(match[1], set()).add(match[2])
            return [
                (read(prefix, up, loaded[0]), read(prefix, down, loaded[1]))
                for prefix, parts in found.items()
                for up, down in _PROJECTIONS
                if parts == {*up, *down}
            ]
        except (ValueError, TypeError) as error:  # also from `ExpertWeights`, for another shape or dtype
            raise Unserved(f"its quantised checkpoint cannot be read: {error}") from error

    def restore(self, name: str, loaded: Pair) -> Pair:
        """The packed form of these weights, or else themselves."""
        w13, w2 = loaded
        if not (w13._token_dtype and w2._token_dtype):
            return loaded
        try:
            candidates = self._nvfp4(name, loaded) if self._declares_nvfp4 or _is_unscaled(w2.data[0]) else []
            if not candidates and (self._checkpoint is not None or self._unfilled):
                candidates = [self.experts(name, w2.device, w2.data.dtype)]
        except Unserved as reason:
            self.note(name, f"keeps the values that it has, as {reason}")
            if self._unfilled:
                self.note(name, UNFILLED)
            return loaded
        # A model may mix formats.
        candidates = [pair for pair in candidates if any(weights.format in _EXPANDED for weights in pair)]
        for packed in candidates:
            if all(map(_same_values, packed, loaded)):
                self.restored.add(name)
                return packed
            if self._unfilled and any(map(_is_unrelated, packed, loaded)):
                self.note(name, _FILLED)
                return packed
        if candidates:
            self.note(name, _DIFFERS)
        return loaded
