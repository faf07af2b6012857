"""Importing a package that only one of opquant's extras installs."""

import importlib
from types import ModuleType

from opquant.core.errors import QuantizationError


def imported(package: str, extra: str, needs: str) -> ModuleType:
    """Import `package`, or raise an error that names its `extra`. `needs` starts that error, as "An adapter needs"."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise QuantizationError(
            f"{needs} the package {package}, which is missing. Install the extra opquant[{extra}]: in a checkout, "
            f"pip install '.[{extra}]'."
        ) from error
