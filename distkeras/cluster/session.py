"""Tells which kind of Spark session the user has."""

from __future__ import annotations

from pyspark.sql import SparkSession

from distkeras.cluster.base import Cluster
from distkeras.cluster.classic import ClassicCluster
from distkeras.cluster.connect import ConnectCluster


def cluster_of(spark: SparkSession) -> Cluster:
    return ConnectCluster(spark) if ".connect." in type(spark).__module__ else ClassicCluster(spark)
