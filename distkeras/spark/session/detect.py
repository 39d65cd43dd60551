"""Tells which kind of Spark session the user has."""

from __future__ import annotations

from pyspark.sql import SparkSession

from distkeras.spark.session import versions
from distkeras.spark.session.base import Cluster
from distkeras.spark.session.classic import ClassicCluster
from distkeras.spark.session.connect import ConnectCluster


def cluster_of(spark: SparkSession) -> Cluster:
    is_client = ".connect." in type(spark).__module__
    versions.check(spark, is_client=is_client)
    cluster = ConnectCluster(spark) if is_client else ClassicCluster(spark)
    cluster.check_gpu_settings()
    return cluster
