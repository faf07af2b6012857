"""Which layer costs the accuracy, and where a backend departs from the converted graph."""

from opquant.diagnosis.diagnosis import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
