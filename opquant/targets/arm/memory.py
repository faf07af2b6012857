"""Choosing Vela's system configuration and memory mode, which say where an Ethos-U's weights and activations lie."""

import configparser
import importlib.resources
import re
from collections.abc import Mapping
from typing import Any

from opquant.backend import QuantizationError, suggest

_STOCK_FILE = "Arm/vela.ini"
_CACHE_FLAG = "--arena-cache-size"
_SHRINK = 31 / 32  # Vela overshoots by about a hundredth, and a cache that is this much smaller costs few cycles
# What ExecuTorch's build_executor_runner.sh builds for. `EthosUCompileSpec` has the modes of U65 and U85 swapped.
_STOCK_RUNNER = {
    "U55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "U65": ("Ethos_U65_High_End", "Sram_Only"),
    "U85": ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB"),
}


def with_memory(npu: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with a `system_config` and a `memory_mode` that suit `npu`, which is named like "ethos-u55-128".

    The defaults are those of ExecuTorch's stock runner. With a `config_ini` of the user's, Vela checks the names.
    """
    if options.get("config_ini") not in (None, _STOCK_FILE):
        return dict(options)
    design, file = npu.split("-")[1].upper(), configparser.ConfigParser()
    file.read_string(importlib.resources.files("ethosu").joinpath(f"config_files/{_STOCK_FILE}").read_text("utf-8"))
    stock_system, stock_mode = _STOCK_RUNNER[design]

    systems = [name for name in _names(file, "System_Config") if design in name]
    system = _chosen(options.get("system_config"), stock_system, systems, f"Ethos-{design} has no system configuration")
    has_dram = file[f"System_Config.{system}"]["axi1_port"] == "Dram"
    # The dedicated modes keep the activations in DRAM.
    modes = [name for name in _names(file, "Memory_Mode") if has_dram or not name.startswith("Dedicated")]
    default = stock_mode if stock_mode in modes else "Sram_Only"
    mode = _chosen(options.get("memory_mode"), default, modes, f"{system} has no memory mode")
    return {**options, "system_config": system, "memory_mode": mode}


def with_smaller_cache(options: Mapping[str, Any], failure: str) -> dict[str, Any] | None:
    """Return options to try again with if `failure` says that Vela's schedule overflows the cache, or else `None`.

    Vela fills a dedicated cache to the brim, and may then fail to place the tensors. A smaller cache gets another
    schedule, which also runs on the larger one.
    """
    overflow = re.search(r"Failed to allocate tensors\. Memory used \d+, limit (\d+)", failure)
    if overflow is None:
        return None
    size = int(int(overflow[1]) * _SHRINK) // 16 * 16
    return {**options, "extra_flags": [*(options.get("extra_flags") or ()), f"{_CACHE_FLAG}={size}"]}  # the last counts


def _names(file: configparser.ConfigParser, kind: str) -> list[str]:
    return [section.removeprefix(f"{kind}.") for section in file.sections() if section.startswith(f"{kind}.")]


def _chosen(given: Any, default: str, known: list[str], complaint: str) -> str:
    if given is None:
        return default
    if given not in known:
        raise QuantizationError(f"{complaint} {given!r}. {suggest('', known)}")
    return given
