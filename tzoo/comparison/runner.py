"""Runs a comparison in a folder, or resumes it there."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tzoo.comparison import plan as stored
from tzoo.comparison.experiment import Judging, read_experiment, with_own_margin
from tzoo.comparison.launchers import LocalLauncher, SlurmLauncher
from tzoo.comparison.plan import Plan
from tzoo.core.errors import TzooError, suggest
from tzoo.core.options import parse
from tzoo.core.storage import hold

if TYPE_CHECKING:
    from tzoo.comparison.report.comparison import Comparison

Source = str | Path | Mapping[str, Any]

LAUNCHERS = ("local", "slurm")


@dataclass(frozen=True)
class Preview:
    """What `compare` would do."""

    runs: list[dict[str, Any]]
    """Each one's `name`, `folder`, whether it is `done`, and its estimated `seconds`."""
    at_once: int
    seconds: float
    """Until all that are not done would end, on this machine."""


def compare(
    experiment: Source,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    jobs: int | None = None,
    launcher: str = "local",
    progress: bool = True,
) -> "Comparison":
    """Trains whatever `out` still lacks, `jobs` trials at a time, and writes the report there.

    A trial that fails stops nothing and raises nothing: see `failures` of the result.
    """
    rules, out = read_experiment(experiment, overrides), Path(out).expanduser()
    _check(out, jobs, launcher)
    with ExitStack() as held:
        local = held.enter_context(closing(LocalLauncher())) if launcher == "local" else None
        # Only now, so that this process and the server import torch side by side.
        from tzoo.comparison import scheduling
        from tzoo.comparison.planning import Planner

        plan = Planner(rules, out, local=bool(local)).plan()
        if local:
            shares = scheduling.share_machine(plan, jobs, _earlier_shares(out))
            plan.shares = len(shares)
            launch = partial(local.run, shares=shares, at_once=jobs or len(shares))
        else:
            slurm = held.enter_context(closing(SlurmLauncher(rules.slurm, out / "logs")))
            launch = partial(slurm.run, at_once=jobs)
        held.callback(hold(out, "another comparison is running").release)
        _keep_earlier(out, plan)
        plan.write(out)
        shown = f"val/{plan.measure(rules)[0].name}" if progress else None
        if progress:
            size = f"variants: {len(plan.variants)}, seeds: {len(plan.seeds)}"
            print(f"Comparing in {out} ({size})", file=sys.stderr)
        scheduling.run_chains(scheduling.tuning_chains(plan, out), launch, shown)
        scheduling.run_chains(scheduling.seed_chains(plan, out), launch, shown)
        if rules.deployment:  # one at a time, so that no latency includes a neighbour's work
            alone = partial(launch, at_once=1)
            scheduling.run_chains(scheduling.timing_chains(plan, out), alone, shown)
        return report(out)


def preview(
    experiment: Source,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    jobs: int | None = None,
    launcher: str = "local",
) -> Preview:
    """Validates every trial and times a few of its steps. Writes nothing to `out`."""
    rules, out = read_experiment(experiment, overrides), Path(out).expanduser()
    _check(out, jobs, launcher)
    from tzoo.analysis.cost.timing import estimate_seconds
    from tzoo.comparison import scheduling
    from tzoo.comparison.planning import Planner

    planner = Planner(rules, out, local=launcher == "local")
    plan = planner.plan()
    at_once, threads = jobs or 1, rules.slurm.cores
    if planner.local:
        shares = scheduling.share_machine(plan, jobs, _earlier_shares(out))
        at_once, threads = jobs or len(shares), shares[0].threads
    seconds: dict[str, float] = {}
    runs: dict[str, dict[str, Any]] = {}
    load = 0.0
    for chain in [*scheduling.tuning_chains(plan, out), *scheduling.seed_chains(plan, out, True)]:
        for job in (job for job in chain if job.folder not in runs):
            stage, done = Path(job.folder).name.rpartition("-seed")[0], job.done
            if not done and stage not in seconds:
                seconds[stage] = estimate_seconds(planner.setups[stage], threads)
            needed = 0 if done else seconds[stage] / job.devices
            runs[job.folder] = {
                "name": job.title,
                "folder": job.folder,
                "done": done,
                "seconds": needed,
            }
            load += needed * (1 if jobs else job.devices) / at_once
    return Preview(list(runs.values()), at_once, max(load, *(r["seconds"] for r in runs.values())))


def report(folder: str | Path, overrides: Mapping[str, Any] | None = None) -> "Comparison":
    """Writes the report again from the trials that are there; `overrides` may judge them anew."""
    folder = Path(folder).expanduser()
    plan = Plan.read(folder)
    judging = parse(Judging, plan.judging | with_own_margin(overrides))
    from tzoo.comparison.report.comparison import Comparison
    from tzoo.comparison.report.files import write_report
    from tzoo.comparison.results import gather

    results = gather(folder, plan, judging)
    write_report(results)
    return Comparison(results)


def _check(out: Path, jobs: int | None, launcher: str) -> None:
    if launcher not in LAUNCHERS:
        raise TzooError(f"no launcher named '{launcher}'. {suggest(launcher, LAUNCHERS)}")
    if jobs is not None and jobs < 1:
        raise TzooError(f"jobs: expected at least 1 (got {jobs}).")
    if out.is_file():
        raise TzooError(f"{out}: is a file. Name a folder with --out.")
    taken = [*out.glob("report.*"), *out.glob("result*.*"), *out.glob("trials")]
    if taken and not (out / stored.FILE).exists():
        raise TzooError(
            f"{out}: holds {taken[0].name} but no comparison. Choose another folder with --out."
        )


def _earlier_shares(out: Path) -> int:
    return Plan.read(out).shares if (out / stored.FILE).exists() else 0


def _keep_earlier(out: Path, plan: Plan) -> None:
    """A report that the new one will not contain moves to `earlier/`. Trials are never removed."""

    def folders(of: Plan) -> set[str]:
        return {recipe.stages[-1].folder(seed) for recipe in of.recipes for seed in of.seeds}

    written = [*out.glob("report.*"), *out.glob("results.*")]
    if written and not folders(Plan.read(out)) <= folders(plan):
        numbers = [int(each.name) for each in out.glob("earlier/*") if each.name.isdigit()]
        shelf = out / "earlier" / str(max(numbers, default=0) + 1)
        shelf.mkdir(parents=True)
        for file in written:
            file.rename(shelf / file.name)
