"""Observers: they gather statistics during calibration and write their own nodes when torchao converts. Private."""
