"""Lowering to LiteRT. The package of the `litert` extra is imported only once that is called."""

from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule

from opquant.backend import Inputs, QuantizationError, imported, suggest
from opquant.runtimes import FORWARD, Lowering, Method, Packaging, Program, ProgramFile
from opquant.targets.litert.packaging import LitertPackaging

# What runs a program here: the interpreter as an app has it, that without its delegate, or the kernels that define
# each operator, which are also those of LiteRT Micro.
KERNELS = ("xnnpack", "builtin", "reference")

IDENTIFIER = b"TFL3"  # the second four bytes of a file

_DEFAULTS: dict[str, Any] = {"integer_io": False, "channels_last": False, "kernels": KERNELS[0]}


class LitertLowering(Lowering):
    """The lowering to a `.tflite` file."""

    runs_natively = True

    @property
    def command_options(self) -> tuple[str, ...]:
        return ("integer_io", "channels_last")

    @property
    def runtimes(self) -> Mapping[str, Mapping[str, Any]]:
        return {f"on the {kernels} kernels": {"kernels": kernels} for kernels in KERNELS}

    def check_options(self, options: Mapping[str, Any]) -> None:
        for name in options.keys() - _DEFAULTS.keys():
            raise QuantizationError(f"Lowering for litert has no option {name!r}. {suggest(name, _DEFAULTS)}")
        integer_io, images, kernels = (_DEFAULTS | dict(options)).values()
        if kernels not in KERNELS:
            raise QuantizationError(f"LiteRT has no kernels {kernels!r}. {suggest(str(kernels), KERNELS)}")
        if not isinstance(integer_io, bool):
            raise QuantizationError(f"integer_io is True or False, not {integer_io!r}.")
        are_names = isinstance(images, list | tuple | set) and all(isinstance(name, str) for name in images)
        if not (isinstance(images, bool) or are_names):
            raise QuantizationError(f"channels_last is True, False or a list of the ports' names, not {images!r}.")
        _require_extra()

    def packaging(self, options: Mapping[str, Any]) -> Packaging:
        return LitertPackaging()

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        return self.compile_methods({FORWARD: Method(module, example)}, {}, options)[FORWARD]

    def compile_methods(
        self, methods: Mapping[str, Method], constants: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Mapping[str, Program]:
        self.check_options(options)
        if constants:
            raise QuantizationError("A .tflite file has no constant methods. Leave out constant_methods.")
        if any(method.dynamic_shapes is not None for method in methods.values()):
            raise QuantizationError(
                "A .tflite file from opquant has fixed sizes. Leave out dynamic_shapes, and lower one method for each "
                "size: they share their weights."
            )
        from opquant.targets.litert.writing import programs

        return programs(methods, self, **_DEFAULTS | dict(options))


def open_file(content: bytes, origin: str) -> ProgramFile:
    """Return the saved file `origin`, ready to run."""
    _require_extra()
    from opquant.targets.litert.saved import SavedLitert

    return SavedLitert(content, origin)


def _require_extra() -> None:
    imported("ai_edge_litert", "litert", "LiteRT needs")
