"""Reads a framework's source for what no signature shows."""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path


def _assignments(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node.value), node.attr


def set_by_models(folders, owner):
    """The attributes that models assign on anything whose name ends as the pattern `owner` does."""
    hint = re.compile(rf"{owner}\.\w+ = ")
    texts = (path.read_text() for folder in folders for path in Path(folder).rglob("*.py"))
    found = (pair for text in texts if hint.search(text) for pair in _assignments(text))
    return {name for target, name in found if re.search(f"{owner}$", target)}


def set_on_self(kind):
    cached = {name for name, value in vars(kind).items() if isinstance(value, functools.cached_property)}
    return cached | {name for target, name in _assignments(inspect.getsource(kind)) if target == "self"}


def keywords(function, callee):
    """Those that `function` passes to `callee`."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == callee)
    return {keyword.arg for call in calls for keyword in call.keywords}


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self"}
