"""The schema of a backend's constraint table, and the checks against it. Nothing here needs an SDK."""

from opquant.core.formats import Format, Granularity
from opquant.validators.plan_checks import shape_violations
from opquant.validators.scale_checks import fits
from opquant.validators.schema import Condition, Port, Row, Table

__all__ = ["Condition", "Format", "Granularity", "Port", "Row", "Table", "fits", "shape_violations"]
