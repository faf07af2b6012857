"""Merging a model's PEFT adapters into its weights."""

import copy
import sys
import warnings
from types import ModuleType
from typing import Any

from torch import nn

from opquant.core.errors import QuantizationError, first_line
from opquant.core.extras import imported


def peft() -> ModuleType:
    """Import peft, or raise an error that says how to install it."""
    return imported("peft", "llm", "An adapter needs")


def is_wrapped(model: Any) -> bool:
    """Tell whether `model` is a `PeftModel`."""
    return "peft" in sys.modules and isinstance(model, peft().PeftModel | peft().PeftMixedModel)


def has_any(model: Any) -> bool:
    """Tell whether `model` has adapters, in a `PeftModel` or loaded into it."""
    return is_wrapped(model) or bool(getattr(model, "peft_config", None))


def attached(model: Any, adapter: str, revision: str | None) -> Any:
    """Return `model` with the `adapter` of this name or folder, or `None` if that lacks weights for this model."""
    try:
        with warnings.catch_warnings(action="ignore"):  # peft only warns of weights that it does not find
            wrapped = peft().PeftModel.from_pretrained(model, adapter, revision=revision)
        wanted = peft().get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        saved = peft().load_peft_weights(adapter, device="cpu", revision=revision)
        return wrapped if wanted.keys() <= saved.keys() else None
    except QuantizationError:
        raise
    except peft().utils.error.NoMatchingPeftModuleError:
        return None
    except Exception as error:  # each reader of its files has errors of its own
        raise QuantizationError(
            f"The adapter {adapter!r} does not load: {first_line(error)}. Save it again."
        ) from error


def merged(model: Any) -> Any:
    """Return a plain copy of a model with its active adapters merged, or `model` itself if it has none."""
    if not has_any(model):
        return model
    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise QuantizationError("This adapter adds virtual tokens, which no weight can hold. Use one such as LoRA.")
    own = copy.deepcopy(model.get_base_model() if is_wrapped(model) else model)
    wrappers = peft().tuners.tuners_utils.BaseTunerLayer, peft().utils.other.AuxiliaryTrainingWrapper
    try:
        while found := next(((path, part) for path, part in own.named_modules() if isinstance(part, wrappers)), None):
            own.set_submodule(found[0], _plain(found[1]))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise QuantizationError(f"This adapter cannot be merged: {first_line(error)}. Use one such as LoRA.") from error
    vars(own).pop("peft_config", None)
    return own.eval()


def _plain(wrapper: Any) -> nn.Module:
    """Return the layer that computes what a `wrapper` of peft does."""
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
    layer = wrapper.get_base_layer()
    if isinstance(getattr(layer, "weight", None), nn.Parameter):  # a tied head and table each have their own adapter
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    if not wrapper.disable_adapters:
        wrapper.merge(safe_merge=True)
    return wrapper.base_layer
