"""Qualcomm's Hexagon Tensor Processor, as ExecuTorch 1.6 and QNN 2.51 reach it."""

import torch

from opquant.backend import Scheme, Target
from opquant.rules import Registry
from opquant.targets.htp import finishing, quirks, rewrites, rules, table
from opquant.targets.htp.language import HtpLanguage
from opquant.targets.htp.lowering import HtpLowering
from opquant.targets.htp.tolerance import TOLERANCE
from opquant.targets.htp.toolchain import onnx_session
from opquant.validators import Granularity

__all__ = ["HtpLowering", "onnx_session", "target"]

_SOCS = {
    68: "QCM6490 SA8295 SA8540 SM8350",
    69: "SM8450 SM8475 SXR2230P",
    73: "QCS9100 SA8255 SC8380XP SM7675 SM8550 SM8635 SSG2115P SSG2125P SXR1230P",
    75: "SM8650",
    79: "SM8750 SXR2330P",
    81: "SA8797 SAR2230P SC8480XP SM8845 SM8850 SW6100",
}
VERSIONS = {soc: version for version, socs in _SOCS.items() for soc in socs.split()}

SCHEMES = (
    Scheme("8a8w", 8, 8),
    Scheme("8a4w", 8, 4),
    Scheme("16a16w", 16, 16),
    Scheme("16a8w", 16, 8),
    Scheme("16a4w", 16, 4),
    Scheme("16a4w_block", 16, 4, Granularity.BLOCK),
    Scheme("16a2w", 16, 2),
    Scheme("fp16a8w", None, 8),
    Scheme("fp16", None, None),
)


def target(soc: str) -> Target:
    """Return the target for the HTP of one SoC, such as "SM8650"."""
    return Target(
        name=f"htp:{soc}",
        version=VERSIONS[soc],
        schemes=SCHEMES,
        rules=Registry(rules.RULES),
        table=table.TABLE,
        custom_rows=table.custom_rows,
        float_type=torch.float16,
        fusions=table.FUSIONS,
        rewrites=rewrites.for_version(VERSIONS[soc]),
        lowering=HtpLowering(soc),
        tolerance=TOLERANCE,
        language=HtpLanguage,
        finish=finishing.finish,
        keeps_requantizing=quirks.keeps_requantizing,
        needs_spare_row=rewrites.needs_spare_row,
        skip_advice=quirks.skip_advice,
    )
