"""Making calls from several threads take turns."""

import contextlib
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """A context, or as `@taking_turns()` a decorator, that one thread is inside at a time. It may be nested.

    `torch.export`, the warning filters, the random generator and the standard streams all belong to the whole process.
    """
    with _LOCK:
        yield
