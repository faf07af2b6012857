"""Setting up qemu, a cross compiler and ExecuTorch's aarch64 libraries, and building the runner and the counter."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

CPU = "cortex-a76"
# The wheel needs glibc 2.28. qemu is held to one release, since its plug-in interface changes between them.
PACKAGES = ("qemu-execve-aarch64=10.2", "gxx_impl_linux-aarch64=14", "sysroot_linux-aarch64=2.34")
INSTALLERS = ("micromamba", "mamba", "conda")
WHEEL_PLATFORM = "manylinux_2_28_aarch64"
# The library of optimized kernels also holds a portable kernel for every other op.
LIBRARIES = ("", "_threadpool", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized")
MARK = "-DMARK=173"  # getppid on aarch64, a system call that nothing else in the runner makes
# qemu looks for a file under the guest's root before the host's. These describe one Cortex-A76, whatever the host has,
# so ExecuTorch starts no other thread.
CPU_FILES = {
    **dict.fromkeys(("kernel_max", "possible", "present", "online"), "0"),
    **dict.fromkeys(("cpu0/topology/physical_package_id", "cpu0/topology/cluster_cpus_list"), "0"),
    "cpu0/regs/identification/midr_el1": "0x414fd0b1",
}

_SOURCES = Path(__file__).parent


class EmulatorError(RuntimeError):
    """The emulator cannot be set up, or cannot run a file."""


@dataclass(frozen=True)
class Toolchain:
    """The folders of conda-forge's packages, of the unpacked wheel, and of what is built from both."""

    tools: Path
    wheel: Path
    built: Path

    def command(self) -> list[str]:
        """Return the command that starts the runner with the counter. The runner's arguments follow it."""
        qemu, counter = self.tools / "bin/qemu-execve-aarch64", str(self.built / "counter.so").replace(",", ",,")
        return [str(qemu), "-cpu", CPU, "-L", str(self.built / "root"), "-plugin", counter, str(self.built / "runner")]


def cache_folder() -> Path:
    """Return the folder that holds the toolchain."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opquant", "aarch64").absolute()


def set_up() -> Toolchain:
    """Return the toolchain. Whatever the cache lacks is first downloaded or built."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise EmulatorError("The emulator needs Linux on x86-64, for which conda-forge builds this qemu.")
    release = version("executorch").partition("+")[0]
    sources = [(_SOURCES / name).read_text() for name in ("runner.cpp", "counter.c", "toolchain.py")]
    tools = _once("tools", PACKAGES, _install_tools)
    wheel = _once("executorch", (release,), lambda folder: _unpack_wheel(release, folder))
    built = _once("runner", (str(tools), str(wheel), *sources), lambda folder: _build(tools, wheel, folder))
    return Toolchain(tools, wheel, built)


def _once(name: str, key: tuple[str, ...], fill: Callable[[Path], None]) -> Path:
    """Return the cache's folder for `key`, which `fill` makes unless it has done so to the end before."""
    folder = cache_folder() / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / ".ready").exists():
            print(f"Setting up {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            (folder / ".ready").touch()
    return folder


def _install_tools(folder: Path) -> None:
    installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
    if installer is None:
        raise EmulatorError(
            f"qemu and the cross compiler come from conda-forge. Put one of {', '.join(INSTALLERS)} on the path."
        )
    options = ("--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", folder)
    _call("install qemu and the cross compiler", installer, "create", *options, *PACKAGES)


def _unpack_wheel(release: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        options = ("--no-deps", "--only-binary=:all:", "--platform", WHEEL_PLATFORM, "--dest", downloads)
        pip = (sys.executable, "-m", "pip", "download")
        _call("download ExecuTorch's aarch64 wheel with pip", *pip, *options, f"executorch=={release}")
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            wanted = [name for name in wheel.namelist() if name.startswith(("executorch/lib/", "executorch/include/"))]
            wheel.extractall(folder, wanted)


def _build(tools: Path, wheel: Path, folder: Path) -> None:
    if shutil.which("cc") is None:
        raise EmulatorError("The qemu plug-in needs this machine's C compiler as `cc`. Install gcc or clang.")
    _make_root(tools, folder / "root")
    _call(
        "build the plug-in", "cc", "-O2", "-shared", "-fPIC", MARK, _SOURCES / "counter.c", "-o", folder / "counter.so"
    )

    include, libraries = wheel / "executorch/include", wheel / "executorch/lib"
    (standard_library,) = tools.glob("lib/gcc/aarch64-*/*/libstdc++.so.6")
    _call(
        "build the runner",
        tools / "bin/aarch64-conda-linux-gnu-g++",
        *("-std=c++20", "-O2", MARK, "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        *(f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10", f"-L{libraries}"),
        *(_SOURCES / "runner.cpp", "-o", folder / "runner"),
        "-Wl,--no-as-needed",  # kernels and backends register themselves when they are loaded
        *(f"-lexecutorch{name}" for name in LIBRARIES),
        *("-Xlinker", f"-rpath={libraries}:{standard_library.parent}"),
    )


def _make_root(tools: Path, root: Path) -> None:
    for name, text in CPU_FILES.items():
        file = root / "sys/devices/system/cpu" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    for name in ("lib", "lib64", "usr"):
        (root / name).symlink_to(tools / "aarch64-conda-linux-gnu/sysroot" / name)


def _call(purpose: str, *command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise EmulatorError(f"Could not {purpose}. {Path(command[0]).name} said:\n{done.stdout[-3000:]}")
