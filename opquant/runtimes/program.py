"""What every backend's lowering returns."""

import os
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Fallback:
    """An operator that runs on the CPU: its name in the lowered graph, its overload, the user's module, and why."""

    node: str
    op: str
    module: str
    reason: str


class Program(Protocol):
    """A compiled model."""

    @property
    def fallbacks(self) -> list[Fallback]:
        """The operators that the backend does not run."""

    @property
    def delegates(self) -> int:
        """Into how many pieces the backend's share is split."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program to a file, atomically."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run it with no device, on inputs shaped like the example."""
