"""A PT2E quantizer built from per-op rules and backend constraint tables."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from opquant._public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import a public name or a submodule on first use.

    torch takes seconds to import, and the command's help needs none of it.
    """
    if not name.startswith("__") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    public = importlib.import_module(f"{__name__}._public") if name == "__all__" or name[0] != "_" else None
    if public is None or name not in ("__all__", *public.__all__):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals().update({key: getattr(public, key) for key in public.__all__})
    return getattr(public, name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
