"""Which layer costs the accuracy, and where a backend departs from the converted graph."""

from opquant.diagnosis.diagnosis import diagnose
from opquant.diagnosis.result import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
