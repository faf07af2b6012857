"""Making calls from several threads take turns."""

import contextlib
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """Let one thread at a time into this context, which may be nested. `@taking_turns()` decorates a function.

    `torch.export`, the warning filters, the random generator and the standard streams all belong to the whole process.
    """
    with _LOCK:
        yield
