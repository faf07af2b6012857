"""TOSA's integer profile and Arm's Ethos-U NPUs, as ExecuTorch 1.6 reaches them."""

from opquant.backend import Scheme, Target
from opquant.rules import Registry
from opquant.runtimes import Tolerance
from opquant.targets.arm import finishing, rewrites, rules, table
from opquant.targets.arm.lowering import ArmLowering
from opquant.targets.arm.table import Family
from opquant.validators import Table

_SIZES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}  # in MACs per cycle
NPUS = tuple(f"{design}-{size}" for design, sizes in _SIZES.items() for size in sizes)

# Each added tensor is one more pass through memory, which is where these NPUs spend their time.
# With a quarter, the gates of a mobile net gain nearly all that they can.
_SPARE_ACTIVATIONS = 0.25
# TOSA's integer ops are exact but for a second rounding when they rescale, and for its 16-bit tables, which
# interpolate between 513 points. Ops on the CPU compute in float32.
_TOLERANCE = Tolerance(float_error=2**-16, wide_error=2**-10, negligible=0.003, negligible_in_bytes=0.003)
_SCHEMES = (Scheme("8a8w", 8, 8), Scheme("16a8w", 16, 8), Scheme("8a4w", 8, 4))


def target(npu: str | None = None) -> Target:
    """Return the target for one of `NPUS`, or for TOSA itself if `npu` is `None`."""
    family = Family.TOSA if npu is None else Family.U85 if npu.startswith("u85") else Family.U55
    rows = Table(table.rows(family))
    return Target(
        name="tosa" if npu is None else f"ethos-u:{npu}",
        schemes=_SCHEMES,
        rules=Registry(rule for rule in rules.RULES if rows.rows(rule.backend_op)),
        table=rows,
        custom_rows=table.custom_rows,
        fusions=frozenset((op, "CLAMP") for op in table.RESCALING if rows.rows(op)),
        rewrites=rewrites.for_family(family),
        spare_activations=_SPARE_ACTIVATIONS,
        finish=finishing.finish,
        lowering=ArmLowering(npu and f"ethos-{npu}"),
        tolerance=_TOLERANCE,
    )
