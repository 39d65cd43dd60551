"""Checks in under a minute whether a cluster can run distkeras: `python -m distkeras.doctor`, or `check(spark)`."""

from distkeras.doctor.examining import check
from distkeras.doctor.report import Finding, Report

__all__ = ["Finding", "Report", "check"]
