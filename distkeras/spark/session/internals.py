"""Every use of Spark beyond its public interface, so that a new Spark release has one file to break."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import pandas as pd
import pyarrow as pa
from pyspark import sql
from pyspark.sql.pandas.types import to_arrow_schema

from distkeras.errors import RunError

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.ml.param import Params


Stage = TypeVar("Stage", bound="Params")
_broadcasts: WeakKeyDictionary[SparkContext, dict[str, Any]] = WeakKeyDictionary()  # by their files
_pinning = threading.Lock()
_UNKNOWN_SERIALIZER = (
    "The executors' PySpark hands rows to a UDF in a way that distkeras does not know. Predict with Spark 4.1 or "
    "later, which over Spark Connect goes for the client too."
)


def kill_task(context: SparkContext, attempt: int, reason: str) -> None:
    context._jsc.sc().killTaskAttempt(attempt, True, reason)


def jobs_with_tag(context: SparkContext, tag: str) -> list[int]:
    return list(context._jsc.sc().statusTracker().getJobIdsForTag(tag))


def task_slots(context: SparkContext) -> int:
    """Count the slots of the executors that have registered."""
    scala = context._jsc.sc()
    return scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())


def local_properties(context: SparkContext) -> Any:
    """Copy this thread's local properties, which hold its jobs' tags, group and pool."""
    return context._jsc.sc().getLocalProperties().clone()


@contextmanager
def using_properties(context: SparkContext, properties: Any) -> Iterator[None]:
    """The jobs that this thread starts in the block have those local properties, and no other thread's jobs do."""
    with _on_one_jvm_thread(context):
        scala = context._jsc.sc()
        before = scala.getLocalProperties()
        scala.setLocalProperties(properties)
        try:
            yield
        finally:
            scala.setLocalProperties(before)


def _on_one_jvm_thread(context: Any) -> AbstractContextManager[None]:
    """Local properties belong to a JVM thread. Under Livy or `PYSPARK_PIN_THREAD=false`, a call may land on any."""
    from py4j.clientserver import ClientServer

    if isinstance(context._gateway, ClientServer):  # which pins every thread
        return nullcontext()
    client = context._gateway._gateway_client
    with _pinning:
        if not hasattr(client, "distkeras_connections"):
            client.distkeras_connections = _Connections(client)
    return client.distkeras_connections.kept()


class _Connections:
    """Lets a thread keep its connection out of the pool of a Py4J client. Each connection is one JVM thread."""

    def __init__(self, client: Any) -> None:
        self.from_pool, self.to_pool = client._get_connection, client._give_back_connection
        # By thread. Each is a stack, because a finalizer may call the JVM in the middle of another call.
        self.idle: dict[int, list[Any]] = {}
        client._get_connection, client._give_back_connection = self.take, self.give_back

    @contextmanager
    def kept(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self.idle:
            yield
            return
        self.idle[thread] = []
        try:
            yield
        finally:
            for connection in self.idle.pop(thread):
                self.to_pool(connection)

    def take(self) -> Any:
        own = self.idle.get(threading.get_ident())
        return own.pop() if own else self.from_pool()

    def give_back(self, connection: Any) -> None:
        if (own := self.idle.get(threading.get_ident())) is None:
            self.to_pool(connection)
        else:
            own.append(connection)


@contextmanager
def interpreter(context: SparkContext, executable: str) -> Iterator[None]:
    """Python functions that are given to Spark in the block run in that interpreter."""
    before, context.pythonExec = context.pythonExec, executable
    try:
        yield
    finally:
        context.pythonExec = before


@contextmanager
def with_variable(context: SparkContext, name: str, value: str) -> Iterator[None]:
    """Python functions that are given to Spark in the block run in processes that have that environment variable."""
    before, context.environment = context.environment, context.environment | {name: value}
    try:
        yield
    finally:
        context.environment = before


def broadcast(context: Any, value: Any) -> Any:
    """Make a broadcast that `remove_unused_broadcasts` can remove later."""
    made, java = context.broadcast(value), context._jvm.java.lang.ref
    _broadcasts.setdefault(context, {})[made._path] = java.WeakReference(made._jbroadcast, java.ReferenceQueue())
    return made


def remove_unused_broadcasts(context: Any) -> None:
    """Only the JVM knows which a plan still needs. It frees the others' blocks, but leaves the driver's files."""
    context._jvm.System.gc()
    files = _broadcasts.get(context, {})
    for path in [path for path, reference in files.items() if reference.isEnqueued()]:
        Path(path).unlink(missing_ok=True)
        del files[path]


@contextmanager
def removing_on_error(context: Any, folder: str, names: Sequence[str]) -> Iterator[None]:
    """If the block fails, remove the folder if it is new, or else those of the `names` in it that are."""
    path = context._jvm.org.apache.hadoop.fs.Path
    files = path(folder).getFileSystem(context._jsc.hadoopConfiguration())
    new = [each for each in (path(folder), *(path(folder, name) for name in names)) if not files.exists(each)]
    try:
        yield
    except BaseException:
        for each in new:
            with suppress(Exception):  # the first error says more
                files.delete(each, True)
        raise


@dataclass(frozen=True)
class ArrowAsPandasUdf:
    """A function of batches of Arrow structs, as a pandas UDF. Spark has no Arrow UDF before 4.1.

    pandas would turn nulls into NaN and long integers into floats, and make an object of each row's array. So while
    the function runs, its worker's serializer converts nothing. Such a worker runs no other UDF meanwhile.
    """

    function: Callable[[Iterator[pa.Array]], Iterator[pa.Array]]

    def __call__(self, columns: Iterator[Any]) -> Iterator[pd.DataFrame]:
        from pyspark.sql.pandas import serializers

        serializer = vars(serializers)["ArrowStreamPandasUDFSerializer"]
        before, results = (serializer.arrow_to_pandas, serializer._create_struct_array), list[pa.Array]()
        serializer.arrow_to_pandas = lambda _, column, *others, **named: column
        serializer._create_struct_array = lambda *others, **named: results.pop()
        try:
            for result in self.function(map(_unconverted, columns)):
                results[:] = [result]
                yield pd.DataFrame(0.0, range(len(result)), [field.name for field in result.type])
                if results:
                    raise RunError(_UNKNOWN_SERIALIZER)
        finally:
            serializer.arrow_to_pandas, serializer._create_struct_array = before


def _unconverted(column: Any) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        raise RunError(_UNKNOWN_SERIALIZER)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def unowned_params(kind: type[Params]) -> Params:
    """The parent of a Param that is declared on a class."""
    return kind._dummy()


def set_params(stage: Stage, **values: Any) -> Stage:
    return stage._set(**values)


def set_defaults(stage: Params, **values: Any) -> None:
    stage._setDefault(**values)


def set_uid(stage: Params, uid: str) -> None:
    stage._resetUid(uid)


def to_arrow(frame: Any) -> pa.Table:
    """`toArrow`, which is public from Spark 4.0."""
    if hasattr(type(frame), "toArrow"):
        return frame.toArrow()
    if hasattr(type(frame), "_collect_as_arrow"):
        batches = frame._collect_as_arrow()
        return pa.Table.from_batches(batches) if batches else to_arrow_schema(frame.schema).empty_table()
    client = frame.sparkSession.client
    return client.to_table(frame._plan.to_proto(client))[0]


def spark_types(name: str) -> tuple[type, ...]:
    """The classes named `DataFrame` or `SparkSession`. Spark Connect's need not derive from the classic ones."""
    connect = sys.modules.get("pyspark.sql.connect.session")
    return tuple(getattr(module, name) for module in (sql, connect) if module)


def physical_plan(frame: Any) -> str:
    """What `explain` prints."""
    if hasattr(type(frame), "_explain_string"):
        return frame._explain_string()
    return frame._sc._jvm.PythonSQLUtils.explainString(frame._jdf.queryExecution(), "simple")
