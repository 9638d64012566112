"""Scores a saved model on benchmarks. They decide no weight, so a finished run can gain them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from tzoo.core.documents import read_yaml, to_yaml
from tzoo.core.storage import hold, read_json, replacing, write_json
from tzoo.data.holdout import SPLITS
from tzoo.hub import sources
from tzoo.models.layerwise import shard_layers
from tzoo.tasks.benchmarks.options import Benchmark
from tzoo.tasks.benchmarks.scores import BenchmarkScores
from tzoo.tasks.benchmarks.suite import Suite
from tzoo.tasks.records import SUFFIX, records_name, save_records
from tzoo.training import launch, ranks, sharding
from tzoo.training.choices import count_devices, pick_device
from tzoo.training.failures import explained
from tzoo.training.folder import FORMAT, RunFolder
from tzoo.training.scoring import DTYPES
from tzoo.training.settings import Train


def score(suite: Suite, source: str, train: Train, changes: Mapping[str, Any]) -> BenchmarkScores:
    """In float32 unless `train` names a precision, and on one device unless it shards the model."""
    count = count_devices(train)[0] if train.shards and not launch.outside_job() else 1
    with explained():
        if count == 1:
            return _score(suite, source, train, changes)
        work = partial(_score_sharded, suite.benchmarks, source, train, changes)
        return launch.launch(work, count, pick_device(train).type)


def _score_sharded(
    benchmarks: Sequence[Benchmark], source: str, train: Train, changes: Mapping[str, Any]
) -> BenchmarkScores:
    """Every rank answers every request, since each holds only a part of each layer."""
    mesh = sharding.mesh(train, pick_device(train), ranks.local_size())
    return _score(Suite(benchmarks), source, train, changes, mesh)


def _score(
    suite: Suite, source: str, train: Train, changes: Mapping[str, Any], mesh: Any = None
) -> BenchmarkScores:
    device = pick_device(train)
    bits, mode = train.precision.replace("auto", "32-true").split("-")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(train.seed)  # for a block that is swapped in
        model = sources.load(source, DTYPES[bits if mode == "true" else "32"], mesh=mesh, **changes)
    model = (model if mesh is None else shard_layers(model, mesh)).to(device)
    with sharding.streamed(model), torch.autocast(device.type, DTYPES[bits], mode == "mixed"):
        return suite.score(model)


def stored_key(result: Mapping[str, Any]) -> str | None:
    """The `Suite.key` of the benchmarks in a run's result, if it has any."""
    return result.get("benchmarks", {}).get("key")


def has_scores(folder: RunFolder, suite: Suite) -> bool:
    return stored_key(read_json(folder.result, FORMAT)) == suite.key


def add_to_run(folder: RunFolder, suite: Suite, train: Train) -> BenchmarkScores:
    """Replaces the benchmarks of a finished run, in its result, its records and its config."""
    lock = hold(folder.path, "another process is working")
    try:
        scores = score(suite, str(folder.model), train, {})
        for stale in folder.records.glob(f"benchmarks/*{SUFFIX}"):
            stale.unlink()
        for name, records in scores.records.items():
            save_records(folder.records / f"{records_name(name)}{SUFFIX}", records, False)
        config = read_yaml(folder.config) | {"benchmarks": [it.dump() for it in suite.benchmarks]}
        with replacing(folder.config) as draft:
            draft.write_text(to_yaml(config), encoding="utf-8")
        result = with_scores(read_json(folder.result, FORMAT), suite, scores)
        write_json(folder.result, result, FORMAT)
    finally:
        lock.release()
    return scores


def with_scores(result: Mapping[str, Any], suite: Suite, scores: BenchmarkScores) -> dict[str, Any]:
    """A run's result with these scores in place of those of any earlier benchmarks."""
    changed = dict(result)
    for key in ("metrics", "intervals", "baselines"):
        own = {name: it for name, it in result.get(key, {}).items() if not _is_benchmark(name)}
        changed[key] = own | getattr(scores, key)
    notices = [it for it in result.get("notices", ()) if it["split"] in ("", *SPLITS)]
    about = {"key": suite.key, "harness": suite.version, "tasks": scores.tasks}
    return changed | {"notices": [*notices, *map(asdict, scores.notices)], "benchmarks": about}


def _is_benchmark(metric: str) -> bool:
    """Whether a metric's full name begins with a task of the harness, and not with a split."""
    return metric.partition("/")[0] not in SPLITS
