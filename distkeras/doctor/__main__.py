"""Checks whether a Spark cluster can run distkeras, and prints what mends each finding. Exits with 1 on a problem."""

from __future__ import annotations

import argparse
import os
import sys

from pyspark.sql import SparkSession

from distkeras.doctor import Finding, Report, check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m distkeras.doctor", description=__doc__)
    parser.add_argument("--master", metavar="URL", help="Spark's master, or sc://host:port for Spark Connect")
    parser.add_argument("--conf", action="append", default=[], metavar="NAME=VALUE", help="a setting of Spark")
    parser.add_argument("--redis-url", action="append", metavar="URL", help="your server, in place of a private one")
    options = parser.parse_args()
    if wrong := [each for each in options.conf if "=" not in each]:
        parser.error(f"--conf takes NAME=VALUE, not {wrong[0]!r}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    settings = {"spark.ui.showConsoleProgress": "false"} | dict(each.split("=", 1) for each in options.conf)
    builder = SparkSession.builder.appName("distkeras doctor").config(map=settings)
    if options.master:
        builder = (builder.remote if options.master.startswith("sc://") else builder.master)(options.master)
    try:
        spark = builder.getOrCreate()
    except Exception as error:  # Java's errors, and Py4J's, have no class in common
        remedy = (
            "Check `--master`, that Java 17 is installed, and that SPARK_HOME is unset or is this PySpark's release."
        )
        cause = " ".join(str(error).strip().splitlines()[:2])
        print(Report([Finding("versions", "problem", f"Spark did not start: {cause}", remedy)]))
        return 1
    try:
        report = check(spark, redis_url=options.redis_url)
        print(report)
    finally:
        spark.stop()
    return int(not report.ok)


if __name__ == "__main__":
    sys.exit(main())
