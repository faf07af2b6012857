"""Take from each Python that starts with this folder on its path what Windows lacks."""

import contextlib
import mmap
import multiprocessing.context
import os
import signal
import sys

for module, names in {
    os: ["fork", "forkpty", "fchmod", "symlink", "killpg", "sched_getaffinity"],
    signal: ["SIGALRM", "SIGCHLD", "alarm", "pause"],
    mmap: [name for name in dir(mmap) if name.startswith("MADV_")],
}.items():
    for name in names:
        delattr(module, name)
for method in ("fork", "forkserver"):
    del multiprocessing.context._concrete_contexts[method]


def _open_files():
    """Yield the files that this process has open or mapped."""
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{descriptor}")
    with open("/proc/self/maps", encoding="utf-8") as maps:
        yield from (line.split(maxsplit=5)[-1].strip() for line in maps)


def _refuse(event, arguments):
    if event == "ctypes.dlopen" and arguments[0] is None and "opquant" in sys._getframe(2).f_code.co_filename:
        raise TypeError("Windows has no library without a name")
    if event in ("os.remove", "os.rename"):
        count = len(arguments) // 2  # the paths, and then the descriptor of a folder for each
        for path, folder in zip(arguments[:count], arguments[count:], strict=True):
            whole = os.path.realpath(os.path.join("" if folder < 0 else f"/proc/self/fd/{folder}", os.fsdecode(path)))
            if whole in set(_open_files()):
                raise PermissionError(13, "Windows neither removes nor replaces a file that is in use", whole)


sys.addaudithook(_refuse)
