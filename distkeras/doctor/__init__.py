"""Checks in under a minute whether a cluster can run distkeras: `python -m distkeras.doctor`, or `check(spark)`."""

from distkeras.doctor.findings import Finding, Report
from distkeras.doctor.run import check

__all__ = ["Finding", "Report", "check"]
