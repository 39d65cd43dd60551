"""From a DataFrame to a launcher: the checks that need no job come first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

from pyspark.sql import DataFrame

from distkeras import checks
from distkeras.cluster.elasticity import Elasticity
from distkeras.cluster.launcher import SparkLauncher, open_ports
from distkeras.cluster.options import ClusterOptions
from distkeras.cluster.session import cluster_of
from distkeras.data import dataframes
from distkeras.data.internals import spark_types
from distkeras.data.schema import check_frame, has_column, is_frame
from distkeras.model.sampling import Tables, check_schema, fraction
from distkeras.model.signature import Signature


@contextmanager
def on_spark(
    signature: Signature,
    dataframe: DataFrame,
    validation: Any,
    workers: int | None,
    least: int | None,
    options: ClusterOptions,
    redis_urls: Sequence[str] | None,
    port: int | None,
) -> Iterator[SparkLauncher]:
    """Leaving it ends the job, and frees every port, key and process. See `open_ports` for the last two."""
    check_frame(dataframe)
    checks.instance(
        "validation", validation, (*spark_types("DataFrame"), Real), "a Spark DataFrame or a fraction", optional=True
    )
    cluster, sources = cluster_of(dataframe.sparkSession), {"training": dataframe}
    if is_frame(validation):
        sources["validation"] = validation
    else:
        validation = fraction(validation)
    signature = signature.for_table(partial(has_column, dataframe))
    columns, raw = signature.columns, signature.is_raw
    projections = {name: dataframes.project(source, columns, name, raw=raw) for name, source in sources.items()}
    for name, projection in projections.items():
        check_schema(signature, projection.schema, name)

    if least is None:
        workers = tasks = cluster.workers(workers, options.start_timeout)
    else:
        workers, tasks = cluster.elastic(workers, least, options.start_timeout)
    with ExitStack() as stack:
        stack.enter_context(cluster.own_jobs())
        ports = open_ports(stack, cluster.network(options), workers, redis_urls, port)
        frames = {
            name: stack.enter_context(dataframes.numbered(projections[name], cached=dataframes.is_cached(source)))
            for name, source in sources.items()
        }
        tables = Tables(signature, frames["training"], frames.get("validation", validation))
        yield SparkLauncher(
            stack, cluster, options, ports, Elasticity(workers, least, tasks, options.start_timeout), tables
        )
