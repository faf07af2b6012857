"""What was decided for each op and why, as data, as text and as a page."""

from opquant.report.report import Report

__all__ = ["Report"]
