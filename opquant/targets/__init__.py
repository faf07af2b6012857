"""Targets: a backend's table, with the rules, rewrites and runtime that it uses."""

import functools
import sys
from collections.abc import Callable
from importlib.metadata import entry_points

from opquant.core.errors import QuantizationError, first_line, suggest
from opquant.language import LanguageBackend
from opquant.planning.target import Target
from opquant.targets import arm, ascend, gguf, htp, litert, lpai, onnx, xnnpack

__all__ = ["Target", "get_target", "target_names"]

_GROUP = "opquant.targets"
_BUILT_IN: dict[str, Callable[[], Target]] = {
    **{f"htp:{soc}": functools.partial(htp.target, soc) for soc in htp.VERSIONS},
    **{f"lpai:{soc}": functools.partial(lpai.target, soc) for soc in lpai.VERSIONS},
    "xnnpack": xnnpack.target,
    "onnxruntime": onnx.target,
    "onnxruntime:xnnpack": functools.partial(onnx.target, for_xnnpack=True),
    "litert": litert.target,
    "gguf": gguf.target,
    **{f"ascend:{chip}": functools.partial(ascend.target, chip) for chip in ascend.CHIPS},
    "tosa": arm.target,
    **{f"ethos-u:{npu}": functools.partial(arm.target, npu) for npu in arm.NPUS},
}
BUILT_IN_LANGUAGES: tuple[type[LanguageBackend], ...] = (xnnpack.XnnpackLanguage, htp.HtpLanguage)


def target_names() -> list[str]:
    """Return the names of the built-in targets, and of those in the entry point group "opquant.targets"."""
    return list(dict.fromkeys([*_BUILT_IN, *(point.name for point in entry_points(group=_GROUP))]))


def module_to_import(name: str) -> str | None:
    """Return the module that `get_target` would import for this name: an entry point's, if it is not imported yet."""
    if name.lower() in map(str.lower, _BUILT_IN):
        return None
    modules = (point.module for point in entry_points(group=_GROUP) if point.name.lower() == name.lower())
    return next((module for module in modules if module not in sys.modules), None)


def get_target(target: str | Target) -> Target:
    """Return the target with a name such as "htp:SM8650". Case does not matter, and a `Target` is returned as it is."""
    if isinstance(target, Target):
        return target
    for name, make in _BUILT_IN.items():
        if name.lower() == str(target).lower():
            return make()
    for point in entry_points(group=_GROUP):
        if point.name.lower() == str(target).lower():
            try:
                offered = point.load()
                offered = offered() if callable(offered) else offered
            except Exception as error:
                reason = f"The target {point.name!r} cannot be loaded from {point.value}: {first_line(error)}."
                raise QuantizationError(f"{reason} Repair or reinstall its package.") from error
            if not isinstance(offered, Target):
                raise QuantizationError(f"{point.value} must be a Target or return one, not {type(offered).__name__}.")
            return offered
    names = target_names()
    raise QuantizationError(f"Unknown target {target!r}. {suggest(str(target), names, limit=len(names))}")


def language_of(target: Target) -> type[LanguageBackend]:
    """Return the target's language-model part, or refuse a target that has none."""
    if target.language is None:
        raise QuantizationError(
            f"{target.name} has no language-model part, which opquant.llm needs. Choose 'xnnpack', 'gguf' or an HTP "
            "target, or give the Target a language=, such as opquant.language.ExplicitCache."
        )
    return target.language
