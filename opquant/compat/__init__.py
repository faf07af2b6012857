"""The interface of ExecuTorch's `QnnQuantizer` on opquant: an existing script changes only its import."""

from opquant.compat.config import (
    ModuleQConfig,
    QuantDtype,
    get_submodule_name_predicate,
    get_submodule_type_predicate,
)
from opquant.compat.quantizer import QnnQuantizer

__all__ = [
    "ModuleQConfig",
    "QnnQuantizer",
    "QuantDtype",
    "get_submodule_name_predicate",
    "get_submodule_type_predicate",
]
