"""The doctor's report, and how Spark's settings and what the executors saw turn into its findings."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from packaging.requirements import Requirement

from distkeras import backends
from distkeras.doctor.probe import Seen
from distkeras.spark.session import slots
from distkeras.spark.session.settings import size_in_bytes

Level = Literal["ok", "warning", "problem"]  # a warning holds back some trainers, or some sizes
TOPICS = ("versions", "slots", "memory", "network", "Redis", "GPUs")
_INDENT, _WIDTH = 19, 110
_GIB = 2**30
_PORTS = "`ClusterOptions(ports=range(40000, 40100))` confines the ports, for a firewall to allow"


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Level
    text: str
    remedy: str = ""  # unless the text says it


@dataclass(frozen=True, repr=False)
class Report:
    """The findings of a check. It shows as a table, in a notebook and when it is printed."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether there is no problem. There may be warnings."""
        return all(finding.level != "problem" for finding in self.findings)

    def __repr__(self) -> str:
        lines = []
        for finding in sorted(self.findings, key=lambda each: TOPICS.index(each.topic)):
            lines.append(_wrapped(f"{finding.level:9}{finding.topic}", finding.text))
            if finding.remedy:
                lines.append(_wrapped("", f"To mend it: {finding.remedy}"))
        return "\n".join([*lines, "", "No problem was found." if self.ok else "Mend the problems before you train."])


def _wrapped(head: str, text: str) -> str:
    wrapper = textwrap.TextWrapper(
        _WIDTH, head.ljust(_INDENT), " " * _INDENT, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(text)


def listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def floors() -> Iterator[Finding]:
    """Find the libraries that are too old, which `pip install --no-deps` does not."""
    with suppress(metadata.PackageNotFoundError):  # it runs from a checkout
        for wanted in map(Requirement, metadata.requires("distkeras") or ()):
            with suppress(metadata.PackageNotFoundError):  # a cluster's own PySpark, or a backend that is not used
                found = metadata.version(wanted.name)
                if not wanted.marker and not wanted.specifier.contains(found, prereleases=True):
                    yield Finding("versions", "problem", f"{wanted.name} is {found}.", f"Run `pip install '{wanted}'`.")


def versions(own: Mapping[str, str], seen: Sequence[Seen]) -> Iterator[Finding]:
    for host, each in {each.host: each for each in seen}.items():
        others = {name: version for name, version in each.versions.items() if version != own.get(name)}
        if each.failure:
            text = f"Keras does not load on {host}: {each.failure}"
            yield Finding("versions", "problem", text, "Install the driver's packages there, or set PYSPARK_PYTHON.")
        elif others:
            remedy = "They should work together. For the same results as here, install the driver's versions."
            yield Finding("versions", "warning", f"Unlike the driver, {host} has {listed(others)}.", remedy)
    if all(each.versions == own for each in seen):
        yield Finding("versions", "ok", f"The executors on {_hosts(seen)} have the same.")


def memory(setting: slots.Settings, seen: Sequence[Seen], budget: int) -> Iterator[Finding]:
    """Weigh the workers' needs against their machines. `budget` is the bytes of rows that each may keep."""
    if not all(each.memory for each in seen):
        return
    needed = max(each.resident for each in seen) + budget
    uses = f"A worker takes up to {needed / _GIB:.1f} GiB outside the JVM, for Keras and its rows, before its model."
    fewer = "raise `spark.task.cpus` for fewer workers, or lower `ClusterOptions(memory_budget=...)`."
    master, findings = setting("master"), []
    if master.startswith(("yarn", "k8s")):
        workers = slots.per_executor(setting, int(setting("executor.cores") or 1))
        if (overhead := _overhead(setting)) < workers * needed:
            text = f"{uses} An executor's container has {overhead / _GIB:.1f} GiB for {workers} of them."
            remedy = f"Set `spark.executor.memoryOverhead={math.ceil(workers * needed / _GIB) + 1}g`, {fewer}"
            findings.append(Finding("memory", "warning", text, remedy))
    for (host, has), workers in Counter((each.host, each.memory) for each in seen).items():
        if has < workers * needed:
            text = f"{uses} {host} has {has / _GIB:.1f} GiB in all, for {workers} of them."
            findings.append(Finding("memory", "warning", text, f"Use larger machines, {fewer}"))
    yield from findings or [Finding("memory", "ok", f"{uses} There is room for that.")]


def _overhead(setting: slots.Settings) -> float:
    """The bytes that an executor's container has beside the JVM's heap.

    Kubernetes's factor of 0.4 for Python is a setting that `spark-submit` adds, and only in cluster mode.
    """
    of_kubernetes = setting("kubernetes.memoryOverheadFactor") if setting("master").startswith("k8s") else ""
    factor = float(setting("executor.memoryOverheadFactor") or of_kubernetes or 0.1)
    least = size_in_bytes(setting("executor.minMemoryOverhead") or "384m")
    default = max(least, factor * size_in_bytes(setting("executor.memory") or "1g"))
    return size_in_bytes(setting("executor.memoryOverhead")) or default


def network(driver: str, encrypted: bool, seen: Sequence[Seen]) -> Iterator[Finding]:
    if cut_off := [each for each in seen if not each.reaches_driver]:
        remedy = f"Give `ClusterOptions(driver_host=...)` an address of this machine that they can reach. {_PORTS}."
        text = f"The executors on {_hosts(cut_off)} cannot reach this process at {driver}, so they can only predict."
        yield Finding("network", "problem", text, remedy)
    else:
        how = "is encrypted" if encrypted else "is not encrypted"
        yield Finding("network", "ok", f"The executors reach this process at {driver}, and a run's own traffic {how}.")
    for failure in {each.cannot_listen for each in seen} - {""}:
        yield Finding("network", "problem", f"An executor cannot listen for its peers. {failure}")
    calls = [(each.host, peer, made) for each in seen for peer, made in each.peers.items()]
    if failed := [f"{host} to {peer}" for host, peer, made in calls if not made]:
        text = f"{len(failed)} of {len(calls)} calls between executors failed, which synchronous trainers need"
        remedy = f"Name their address with `ClusterOptions(interface=...)` or `worker_host`. {_PORTS}."
        yield Finding("network", "problem", f"{text}: {', '.join(failed[:3])}.", remedy)
    elif calls:
        yield Finding("network", "ok", f"{sum(bool(each.peers) for each in seen)} tasks reach each other, both ways.")
    elif len(seen) > 1 and not cut_off:
        text = "No two tasks ran at once, so calls between executors were not tried."
        yield Finding("network", "warning", text, "Check again when no other job holds the slots.")


def gpus(setting: slots.Settings, seen: Sequence[Seen]) -> Finding:
    backend, loaded = backends.in_use(), [each for each in seen if not each.failure]
    if blind := [each for each in loaded if each.gpus_given and not each.gpus_found]:
        text = f"Spark gives each task a GPU, but {backend} finds none on {_hosts(blind)}, and would use the processor."
        return Finding("GPUs", "warning", text, f"Install NVIDIA's driver there, and a build of {backend} for CUDA.")
    if free := [each for each in loaded if each.gpus_found and not each.gpus_given]:
        amount = max(max(each.gpus_there, each.gpus_found) for each in free)
        if slots.is_one_process(setting("master")):
            text = (
                f"This machine has {amount}, and each worker takes one. To predict, all task slots load the model onto "
                "them, so raise `spark.task.cpus` if their memory runs out."
            )
            return Finding("GPUs", "ok", text)
        remedy = (
            f"Set `spark.executor.resource.gpu.amount={amount}`, its `discoveryScript`, and "
            "`spark.task.resource.gpu.amount=1`."
        )
        text = f"There are GPUs on {_hosts(free)}, but Spark does not hand them out, so several tasks may use one."
        return Finding("GPUs", "warning", text, remedy)
    has_several = int(setting("executor.resource.gpu.amount") or 0) > 1 and any(each.gpus_given for each in seen)
    if has_several and setting("python.worker.reuse").lower() != "false":
        text = "An executor has several GPUs, and a Python worker that is reused cannot change from one to another."
        return Finding("GPUs", "problem", text, "Set `spark.python.worker.reuse=false`.")
    if any(each.gpus_found for each in seen):
        return Finding("GPUs", "ok", "Each task finds its GPU.")
    if unused := [each for each in loaded if each.gpus_there]:
        text = f"Workers use the processor. For the GPUs on {_hosts(unused)}, install a build of {backend} for CUDA."
        return Finding("GPUs", "ok", text)
    return Finding("GPUs", "ok", "None: workers use the processor.")


def _hosts(seen: Sequence[Seen]) -> str:
    names = sorted({each.host for each in seen})
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
