"""Boolean options, which Python would otherwise read as true for any text that is not empty."""

import warnings

from torch.compiler import is_compiling

_NO = ("false", "f", "0", "no", "n", "off", "none", "null", "disable", "disabled")


def switch(name: str, value: object) -> bool:
    """Text that says no is refused. Anything else keeps its truth value, and warns if that may mislead."""
    if isinstance(value, bool):
        return value
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if isinstance(text, str) and text.strip().lower() in _NO:
        raise ValueError(f"{name}: expected True or False, got the string {value!r}")
    if value not in (None, 0, 1) and not is_compiling():  # a warning would break the graph
        warnings.warn(f"{name}: expected True or False, got {value!r}; taken as {bool(value)}", stacklevel=3)
    return bool(value)
