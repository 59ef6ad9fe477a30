"""The releases of Transformers that the adapter is tested with."""

import logging

from ...version import __version__

_OLDEST, _NEWEST = (5, 17), (5, 27)
REMEDY = 'pip install "transformers>={}.{},<{}.{}"'.format(*_OLDEST, _NEWEST[0], _NEWEST[1] + 1)


def warn_if_untested(version: str) -> None:
    if not _OLDEST <= tuple(map(int, version.split(".")[:2])) <= _NEWEST:
        untested = f"moe_kernels {__version__} was not tested with Transformers {version}"
        logging.getLogger(__name__).warning("%s. For a tested release: %s", untested, REMEDY)
