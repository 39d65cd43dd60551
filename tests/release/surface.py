"""Lists the public interface. At a release: `python -m tests.release.surface > tests/fixtures/api/<commit>.json`."""

import inspect
import json
from functools import cached_property
from pkgutil import resolve_name

TRAINERS = "AllReduce SingleTrainer EnsembleTrainer AveragingTrainer DiLoCo DOWNPOUR AGN ADAG DynSGD AEASGD EAMSGD"
TRAINERS += " Forecast Asynchronous"
TRANSFORMERS = "MinMax Standard Dense Reshape OneHot BinaryLabel LabelIndex"
RUNNING = "train simulate get_training_time num_updates get_history get_executor_history get_averaged_history"
COLUMNS = ["FeaturesCol", "PredictionCol", "ProbabilityCol", "RawPredictionCol"]
OPTIONS = ["LabelCol", "WeightCol", "BatchSize", "NumEpoch", "NumWorkers", "LearningRate", "CommunicationWindow"]
OPTIONS += ["ValidationFraction", "ValidationIndicatorCol"]


def accessors(names):
    return " ".join(f"{verb}{name}" for name in names for verb in ("get", "set"))


PUBLIC = {  # each name, and its members
    **{f"distkeras.trainers:{name}": RUNNING for name in TRAINERS.split()},
    **{f"distkeras.transformers:{name}Transformer": "transform" for name in TRANSFORMERS.split()},
    **dict.fromkeys(["distkeras:compare", "distkeras:sweep", "distkeras:advise", "distkeras.utils:shuffle"], ""),
    **dict.fromkeys(["distkeras:ClusterOptions", "distkeras:adapt", "distkeras.staleness:Update"], ""),
    **dict.fromkeys(["distkeras.datasets:fashion_mnist", "distkeras.datasets:fashion_mnist_arrays"], ""),
    "distkeras:Trainer": RUNNING,
    "distkeras:DistKerasError": "",
    "distkeras:SimulatedCluster": "from_history",
    "distkeras:Comparison": "table target verdict conditions plot to_html save load",
    "distkeras.doctor:check": "",
    "distkeras.doctor:Report": "ok",
    "distkeras.doctor:Finding": "",
    "distkeras:History": "epochs validations commits workers events num_commits mean_staleness plot plot_staleness "
    "save load",
    "distkeras.staleness:Rule": "apply pull foresee centre_state worker_state coarse_state whole_variables",
    "distkeras.staleness:Commit": "delta",
    "distkeras.analysis.sweep:Sweep": "plot",
    "distkeras.predictors:ModelPredictor": "predict",
    "distkeras.evaluators:ModelEvaluator": "evaluate",
    "distkeras.evaluators:AccuracyEvaluator": "evaluate",
    "distkeras.ml:KerasEstimator": f"setParams {accessors(COLUMNS + OPTIONS)}",
    "distkeras.ml:KerasModel": f"setParams {accessors(COLUMNS)}",
}


def describe(name):
    """A parameter a line, as "name KIND default"; or "attribute"."""
    thing = resolve_name(name)
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    if is_error or isinstance(thing, cached_property) or not callable(thing):
        return "attribute"
    return [
        f"{each.name} {each.kind.name} {'required' if each.default is each.empty else repr(each.default)}"
        for each in inspect.signature(thing).parameters.values()
    ]


if __name__ == "__main__":
    names = [full for name, members in PUBLIC.items() for full in (name, *(f"{name}.{m}" for m in members.split()))]
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(describe(name))}" for name in names) + "\n}")
