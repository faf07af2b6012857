"""Qualcomm's low-power engine, LPAI, described by how it differs from HTP.

No compiler for it is published, so no row is confirmed.
"""

from dataclasses import replace

from opquant.backend import Target
from opquant.rules import Registry
from opquant.targets import htp
from opquant.validators import Granularity, Row, Table

VERSIONS = {"SAR2230P": 6, "SM8850": 6}

_SOURCE = "unconfirmed: HTP's row, for an op that ExecuTorch 1.6 annotates for LPAI"
_LACKING = """
    Conv3d TransposeConv3d GroupNorm GridSample CumulativeSum TopK ScatterElements Elu HardSigmoid Tile
    ElementWiseSelect ElementWiseAnd ElementWiseNot
    ElementWiseAbs ElementWiseAsin ElementWiseAtan ElementWiseCeil ElementWiseCos ElementWiseFloor ElementWiseNeg
    ElementWiseRound ElementWiseRsqrt ElementWiseSign ElementWiseSin ElementWiseOr ElementWiseXor
    ElementWiseEqual ElementWiseNotEqual ElementWiseLess ElementWiseLessEqual ElementWiseGreater ElementWiseGreaterEqual
"""
_HTP_ONLY = frozenset(_LACKING.split())
_LIKE = "SM8350"  # an SoC whose HTP, like LPAI, has no weights in blocks


def _is_offered(row: Row) -> bool:
    """Tell whether LPAI has this row of HTP's. It lacks some ops, floats, and weights in blocks or below 4 bits."""
    formats = [port.format for port in row.ports.values()]
    plain = all(format and format.bits >= 4 and format.granularity is not Granularity.BLOCK for format in formats)
    return plain and row.op not in _HTP_ONLY


def target(soc: str) -> Target:
    """Return the target for the LPAI of one of the SoCs in `VERSIONS`."""
    like = htp.target(_LIKE)
    custom_rows = like.custom_rows
    assert custom_rows is not None
    return Target(
        name=f"lpai:{soc}",
        version=VERSIONS[soc],
        schemes=[scheme for scheme in like.schemes if scheme.name in ("8a8w", "8a4w", "16a16w", "16a8w", "16a4w")],
        rules=Registry(rule for rule in dict.fromkeys(like.rules.values()) if rule.backend_op not in _HTP_ONLY),
        table=Table(replace(row, source=_SOURCE, since=0) for row in like.table if _is_offered(row)),
        custom_rows=lambda op: [replace(row, since=0) for row in custom_rows(op) if _is_offered(row)],
        fusions=frozenset(pair for pair in like.fusions if pair[0] not in _HTP_ONLY),
        rewrites=like.rewrites,
    )
