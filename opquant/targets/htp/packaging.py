"""An HTP program in a bundle: Qualcomm's libraries, and the check with ExecuTorch's runner for QNN."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opquant.runtimes import Contents, DeviceCheck, Library, PtePackaging, ReferenceCall, compared, on_device, pushed
from opquant.targets.htp import toolchain


class HtpPackaging(PtePackaging):
    """The packaging for the HTP of one SoC. With `shared_buffer`, the app gives the memory of inputs and outputs."""

    def __init__(self, soc: str, shared_buffer: bool) -> None:
        super().__init__("qnn_executorch_backend", "-DEXECUTORCH_BUILD_QNN=ON")
        self._soc, self._shared_buffer = soc, shared_buffer

    def contents(self, file: Path) -> Contents:
        own, (release, version) = super().contents(file), self._toolchain()
        sdk = Library(
            "Qualcomm AI Engine Direct (QNN)", "backend", release, f"From its SDK: {', '.join(_files(version))}"
        )
        settings = {"soc": self._soc, "htp_version": version, "shared_buffer": self._shared_buffer}
        return replace(own, libraries=[*own.libraries, sdk], settings=settings)

    def commands(self, file: Path, bundled: Path | None, calls: Sequence[ReferenceCall]) -> DeviceCheck:
        libraries = (f'"$QNN_SDK_ROOT/{library}"' for library in _files(self._toolchain()[1]))
        built = (
            "examples/qualcomm/executor_runner/qnn_executor_runner",
            "backends/qualcomm/libqnn_executorch_backend.so",
        )
        commands = pushed(*(f'"$EXECUTORCH_BUILD/{path}"' for path in built), *libraries, file.name, "reference")
        for index, call in enumerate(calls):  # they are in the file's order, which has its constant methods last
            listing = f"reference/{call.method}/inputs.txt"
            names = " ".join(given.file for given in call.inputs if given.file)
            (file.parent / listing).write_bytes(f"{names}\n".encode())
            paths = f"--model_path={file.name}", f"--input_list_path={listing}", "--output_folder_path=."
            settings = f"--method_index={index}", *(["--shared_buffer"] if self._shared_buffer else [])
            commands += [on_device("./qnn_executor_runner", *paths, *settings), *compared(call, "output_0_{}.raw")]
        note = (
            f"The phone must have an {self._soc}. Set QNN_SDK_ROOT to Qualcomm's SDK, and EXECUTORCH_BUILD to the "
            "folder build-android that ExecuTorch's backends/qualcomm/scripts/build.sh makes."
        )
        return DeviceCheck(commands, [note])

    def _toolchain(self) -> tuple[str, int]:
        """Return the release of QNN that has compiled the file, and the version of the SoC's HTP."""
        with toolchain.activated(), toolchain.captured_output():
            from executorch.backends.qualcomm.utils.check_qnn_version import get_sdk_build_id
            from executorch.backends.qualcomm.utils.utils import get_soc_to_htp_arch_map

            return get_sdk_build_id().removeprefix("v"), int(get_soc_to_htp_arch_map()[self._soc])


def _files(version: int) -> list[str]:
    host = (f"lib/aarch64-android/libQnn{name}.so" for name in ("Htp", "System", f"HtpV{version}Stub"))
    return [*host, f"lib/hexagon-v{version}/unsigned/libQnnHtpV{version}Skel.so"]
