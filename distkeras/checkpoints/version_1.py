"""Gives the fields of a version 1 checkpoint today's form."""

from __future__ import annotations

from typing import Any

import numpy as np

from distkeras.protocol.centre import CommitRecord

Fields = dict[str, Any]


def upgraded(old: Fields) -> Fields:
    kept = {name: old[name] for name in ("identity", "content", "geometry", "first_rates", "rates", "seconds")}
    run, model = old["run"], old["model"]
    workers = [own and _worker(own) for own in run["own"]]
    if "centre" in run:
        snapshot = _asynchronous(run)
    else:
        snapshot = {"kind": "synchronous", "step": run["step"], "marked_step": run["marked_step"]}
        if old["geometry"]["window"] == 1 and run["own"][0].get("local") is not None:
            # SingleTrainer's `model` is that of the epoch's start.
            model = model | {"trainable": run["own"][0]["local"]}
    snapshot["workers"] = workers
    return {**kept, "model": model, "position": old["tally"], "snapshot": snapshot, "history": _history(old["history"])}


def _worker(old: Fields) -> Fields:
    log = old["step_log"]
    new = {name: value for name, value in old.items() if name not in ("local", "window_rows", "velocity")}
    new["step_log"] = {**log["columns"], "calls": log["calls"], "stride": log["stride"]}
    if "local" in old:
        velocity = old["velocity"] if isinstance(old["velocity"], np.ndarray) else None
        new["window"] = {"weights": old["local"], "rows": old["window_rows"], "velocity": velocity}
    return new


def _asynchronous(run: Fields) -> Fields:
    shards = [{"arrays" if k == "layers" else k: v for k, v in part["shard"].items()} for part in run["centre"]]
    stored = [
        {"values": part["values"], "commits": part["commits"], "rows": part["rows"], "windows": dict(part["windows"])}
        for part in run["centre"]
    ]
    last, ahead = run["stream"].get("last"), run["stream"].get("ahead", [])
    return {
        "kind": "asynchronous",
        "centre": {"shards": shards, "stored": stored},
        "stream": run["stream"] | {"last": _commit(last) if last else None, "ahead": list(map(_commit, ahead))},
        "epochs": run["epochs"],
        "warmup_steps": run["warmup_steps"],
    }


def _commit(old: Fields) -> Fields:
    """Leave out "window" and "pulled", which meant other things in version 1."""
    return {name: old[name] for name in CommitRecord.__struct_fields__ if name in old.keys() - {"window", "pulled"}}


def _history(old: Fields) -> Fields:
    commits = old["commits"]
    totals = {name: commits[name] for name in ("stride", "count", "later_count", "later_staleness")}
    rest = {"tables": old["tables"], "commits": commits["columns"] | {"turn": commits["turns"]}}
    return {"files": [], "rest": rest, "totals": totals | {"seen": dict(commits["seen"])}}
