"""A GGUF file in a bundle. llama.cpp takes text and keeps the cache, so an app calls no method with tensors."""

from collections.abc import Sequence
from pathlib import Path

from opquant.runtimes import Contents, DeviceCheck, Library, Packaging, ReferenceCall, ReferenceText, on_device, pushed


class GgufPackaging(Packaging):
    """The packaging of GGUF files, which llama.cpp's `llama-simple` checks on a prompt."""

    def __init__(self) -> None:
        super().__init__("gguf", ".gguf")

    def contents(self, file: Path) -> Contents:
        with file.open("rb") as opened:
            version = int.from_bytes(opened.read(8)[4:], "little")  # after the four letters of its name
        release = f"any that reads GGUF {version} and runs the template"
        return Contents([Library("llama.cpp", "runtime", release)], methods={}, settings={"gguf_version": version})

    def device_check(self, file: Path, calls: Sequence[ReferenceCall], text: ReferenceText | None) -> DeviceCheck:
        if text is None:
            return DeviceCheck()
        run = on_device("./llama-simple", "-m", file.name, "-n", str(text.tokens), text.prompt)
        note = (
            "Set LLAMA_SIMPLE to the path of llama.cpp's llama-simple, built for Android with -DBUILD_SHARED_LIBS=OFF. "
            "It prints the reference prompt and its answer."
        )
        return DeviceCheck([*pushed('"$LLAMA_SIMPLE"', file.name), run], [note])
