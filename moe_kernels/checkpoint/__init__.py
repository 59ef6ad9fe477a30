"""Layers from and to safetensors files. Nothing here unpickles or runs a model's code."""

from .description import ModelDescription
from .files import CheckpointError
from .pretrained import from_pretrained
from .reading import describe
from .saved import load, save

__all__ = ["CheckpointError", "ModelDescription", "describe", "from_pretrained", "load", "save"]
