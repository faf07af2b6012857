"""The exception and the warning that opquant raises."""

import difflib
import numbers
from collections.abc import Iterable


class QuantizationError(ValueError):
    """A request that opquant cannot carry out. The message names the cause and a remedy."""


class SimulatorError(QuantizationError):
    """The program compiled, and only a device can run it."""


class QuantizationWarning(UserWarning):
    """The result differs from what was asked for."""


def first_line(error: Exception) -> str:
    """Return the first line of another library's error, without its full stop, to quote inside a sentence."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def require_number(name: str, given: object, low: float, high: float, *, whole: bool = False) -> float:
    """Return `given` if it is a number from `low` to `high`, and otherwise raise an error that calls it `name`."""
    is_number = isinstance(given, numbers.Integral if whole else numbers.Real) and not isinstance(given, bool)
    if not is_number or not low <= given <= high:  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        raise QuantizationError(f"{name} must be {kind} from {low:g} to {high:g}, not {given!r}.")
    return given  # type: ignore[return-value]


def suggest(given: str, known: Iterable[str], *, limit: int = 12) -> str:
    """Return a sentence that lists the near matches of `given`, or else the first choices."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(given.lower(), by_lower, n=4, cutoff=0.6)
    if near:
        return f"Did you mean {' or '.join(repr(by_lower[name]) for name in near)}?"
    names = [repr(name) for name in by_lower.values()]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return f"Choose from {', '.join(names[:limit])}{more}." if names else "There are none to choose from."
