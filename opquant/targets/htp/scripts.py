"""The parts of ExecuTorch that Qualcomm's example scripts call, for `opquant.compat` to re-export."""

from typing import Any

from opquant.targets.htp import toolchain


def soc_info(soc: str) -> Any:
    # ExecuTorch has no public name for this table.
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset, _soc_info_table

    return _soc_info_table[QcomChipset[soc]]


def build_executorch_binary(*arguments: Any) -> None:
    """Call ExecuTorch's function of this name, with Qualcomm's SDK set up."""
    with toolchain.activated():
        from executorch.backends.qualcomm import export_utils

        export_utils.build_executorch_binary(*arguments)
