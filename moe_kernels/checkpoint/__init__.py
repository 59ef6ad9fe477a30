"""Layers from and to safetensors files. Nothing here unpickles or runs a model's code."""

from .description import ModelDescription, describe
from .files import CheckpointError
from .pretrained import from_pretrained
from .saved import load, save

__all__ = ["CheckpointError", "ModelDescription", "describe", "from_pretrained", "load", "save"]
