"""How a back end says that it cannot serve."""


class Declined(RuntimeError):
    """A back end cannot serve a problem. The message gives the reason and, if there is one, the cure."""


class FallbackWarning(UserWarning):
    """A GPU is being served by a slower back end than it could be."""
