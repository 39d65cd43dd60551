import math
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pyspark
import pytest
from msgspec.structs import replace

from distkeras import ClusterOptions, DistKerasError, doctor
from distkeras.centre.redis import server
from distkeras.doctor import findings, probe
from distkeras.doctor.findings import TOPICS
from distkeras.doctor.probe import Seen
from distkeras.spark.job.launcher import SparkLauncher
from distkeras.trainers import DOWNPOUR
from tests.centre.servers import UsersServer
from tests.spark.test_slots import settings
from tests.support import blobs, classifier, frame, redis_children

GIB = 2**30
SEEN = Seen("a", {"Keras": "3.9.0"}, memory=16 * GIB, resident=GIB, reaches_driver=True)


def troubles(report):
    return {(each.topic, each.level): f"{each.text} {each.remedy}" for each in report.findings if each.level != "ok"}


@pytest.mark.contract
def test_a_sound_session(spark):
    report = doctor.check(spark)
    assert report.ok
    assert not troubles(report)
    assert {finding.topic for finding in report.findings} == set(TOPICS)
    for text in (f"Spark {spark.version}", "3 task slots", "3 tasks reach each other", "No problem was found."):
        assert text in " ".join(str(report).split())
    assert not redis_children()


@pytest.mark.slow
def test_an_encrypted_check_hides_the_password_from_spark(spark, redis_url, monkeypatch):
    def recorded(*arguments):
        pickles.append(pickle.dumps(task := probe.Probe(*arguments)))
        return task

    pickles = []
    monkeypatch.setattr(doctor.run, "Probe", recorded)
    report = doctor.check(spark, cluster=ClusterOptions(driver_host="127.0.0.1"), redis_url=redis_url)
    assert not troubles(report)
    for text in ("traffic is encrypted", "3 tasks reach each other", "run scripts on it"):
        assert text in " ".join(str(report).split())
    (sent,) = pickles
    assert urlsplit(redis_url).password.encode() not in sent


def test_redis_is_not_called_sound_if_an_executor_has_not_tried_it():
    tried = replace(SEEN, reaches_redis=True)
    assert [doctor.run._redis([], [tried, other]).level for other in (tried, SEEN)] == ["ok", "warning"]


@pytest.mark.slow
def test_executors_that_do_not_reach_each_other_and_a_wrong_password(spark, redis_url):
    wrong = redis_url.replace("@", "-hunter2@")
    report = doctor.check(spark, cluster=ClusterOptions(worker_host="$NO_SUCH_NAME"), redis_url=wrong)
    assert "names a variable that is not set" in troubles(report)["network", "problem"]
    assert "Check the password" in troubles(report)["Redis", "problem"]
    assert "hunter2" not in str(report)
    assert not report.ok


@pytest.mark.slow
def test_executors_that_do_not_reach_the_driver(spark, monkeypatch):
    real = doctor.run.Probe
    with socket.socket() as deaf:  # a port of ours that takes no calls, as behind a firewall
        deaf.bind(("127.0.0.1", 0))
        elsewhere = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr(doctor.run, "Probe", lambda network, _, redis: real(network, elsewhere, redis))
        monkeypatch.setattr(server.shutil, "which", lambda *_, **__: None)
        found = troubles(doctor.check(spark))
    assert "cannot reach this process" in found["network", "problem"]
    assert "driver_host" in found["network", "problem"]
    assert "asynchronous trainers cannot run" in found["Redis", "warning"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["a Sentinel's port", "no scripts"])
def test_a_server_that_answers_but_cannot_train_is_a_problem_and_fails_a_run_at_once(
    spark, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(SparkLauncher, "launch", lambda *_: pytest.fail("the workers were launched"))
    with ExitStack() as stack:
        if kind == "no scripts":
            users, remedy = UsersServer(stack, tmp_path), "+@scripting"
            users("ACL", "SETUSER", "default", "-@scripting")
        else:
            users, remedy = UsersServer(stack, tmp_path, configuration=[]), "redis+sentinel://"
        assert remedy in troubles(doctor.check(spark, redis_url=users.url))["Redis", "problem"]
        with pytest.raises(DistKerasError, match="The driver was refused") as raised:
            DOWNPOUR(classifier(), redis_url=users.url).train(frame(spark, *blobs()))
    assert remedy in str(raised.value)


def test_a_pyspark_of_another_release_is_the_one_finding(spark, monkeypatch):
    monkeypatch.setattr(pyspark, "__version__", "3.4.1")
    (finding,) = doctor.check(spark).findings
    assert (finding.level, "PySpark is 3.4.1" in finding.text) == ("problem", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["--master", "local[2]"], 0, "2 tasks reach each other"),
        (["--master", "local[1]", "--conf", "spark.executor.pyspark.memory=1g"], 1, "`spark.executor.memoryOverhead`"),
        (["--master", "nonsense"], 1, "Spark did not start"),
    ],
)
def test_the_command(tmp_path, arguments, code, text):
    command = [sys.executable, "-m", "distkeras.doctor", "--conf", "spark.ui.enabled=false", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, text in " ".join(done.stdout.split())) == (code, True), done.stdout + done.stderr[-2000:]


@pytest.mark.parametrize(
    ("given", "has", "remedy"),
    [
        ("yarn executor.cores=4 executor.memory=8g", 16, "spark.executor.memoryOverhead=9g"),
        ("yarn executor.cores=4 executor.memoryOverhead=8192", 16, ""),
        ("k8s://api executor.memory=8g", 16, "spark.executor.memoryOverhead=3g"),
        ("k8s://api executor.memory=8g kubernetes.memoryOverheadFactor=0.4", 16, ""),
        ("k8s://api kubernetes.memoryOverheadFactor=4 executor.memoryOverheadFactor=0.2", 16, "Overhead=3g"),
        ("yarn executor.memory=8g kubernetes.memoryOverheadFactor=0.4", 16, "spark.executor.memoryOverhead=3g"),
        ("yarn executor.minMemoryOverhead=2g", 16, ""),
        ("spark://a", 3, "Use larger machines"),
    ],
)
def test_memory(given, has, remedy):
    (finding,) = findings.memory(settings(given), [replace(SEEN, memory=has * GIB)] * 2, GIB)
    assert (finding.level == "ok", remedy in finding.remedy) == (not remedy, True)


def test_memory_is_left_out_where_the_system_does_not_tell_it(monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    seen = replace(SEEN, memory=probe._memory(), resident=math.nan)
    assert not list(findings.memory(settings("local"), [seen], GIB))


@pytest.mark.parametrize(
    ("given", "gpus", "remedy"),
    [
        ("yarn", (1, 1), ""),
        ("yarn", (1, 0), "for CUDA"),
        ("yarn", (0, 1), "spark.executor.resource.gpu.amount=4"),
        ("local[8]", (0, 1), ""),
        ("local[8] executor.resource.gpu.amount=2", (0, 0), ""),
        ("yarn executor.resource.gpu.amount=2", (1, 1), "spark.python.worker.reuse=false"),
        ("yarn executor.resource.gpu.amount=2 python.worker.reuse=false", (1, 1), ""),
    ],
)
def test_gpus(given, gpus, remedy):
    finding = findings.gpus(settings(given), [replace(SEEN, gpus_given=gpus[0], gpus_found=gpus[1], gpus_there=4)])
    assert (finding.level == "ok", remedy in finding.remedy) == (not remedy, True)


def test_a_call_that_fails_in_one_direction_and_a_version_that_differs():
    seen = [replace(SEEN, peers={"tcp://b:1": True}), replace(SEEN, host="b", peers={"tcp://a:1": False})]
    assert "1 of 2 calls between executors failed" in list(findings.network("tcp://d:1", True, seen))[-1].text
    assert [each.text for each in findings.versions({"Keras": "3.9.2"}, seen[:1])] == [
        "Unlike the driver, a has Keras 3.9.0."
    ]
