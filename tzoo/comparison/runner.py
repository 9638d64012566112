"""Runs a comparison in a folder, or resumes it there."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tzoo.comparison.experiment import (
    Experiment,
    Judging,
    ladder_advice,
    read_experiment,
    with_own_margin,
)
from tzoo.comparison.launchers import LocalLauncher, SlurmLauncher
from tzoo.comparison.plan import Plan
from tzoo.comparison.progress import Progress
from tzoo.comparison.report.ownership import archive_report
from tzoo.comparison.trials import Search, Trial
from tzoo.core.errors import TzooError, suggest
from tzoo.core.options import parse
from tzoo.core.outputs import COMPARISON
from tzoo.core.storage import hold

if TYPE_CHECKING:
    from tzoo.comparison.job import Job
    from tzoo.comparison.planning import Planner
    from tzoo.comparison.report.comparison import Comparison
    from tzoo.training.schedules import Schedule

Source = str | Path | Mapping[str, Any]

LAUNCHERS = ("local", "slurm")
START_SECONDS = 10
"""About what a command spends on imports, planning and its report."""
TRIAL_SECONDS = 0.3
"""About what the smallest trial spends on starting, saving and samples."""


@dataclass(frozen=True)
class Preview:
    """What `compare` would do."""

    runs: list[dict[str, Any]]
    """Each one's `name`, `folder`, whether it is `done`, and its estimated `seconds`."""
    at_once: int
    seconds: float
    """Until all that are not done would end on this machine, start-up and report included."""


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
        from tzoo.comparison import scheduling, sharing
        from tzoo.comparison.gathering import seeds_wanted

        planner, plan = _plan(rules, out, local=bool(local))
        if local:
            shares = scheduling.share_machine(plan, jobs, _earlier_shares(out))
            plan.shares = len(shares)
            machine = sharing.Machine(local.run, shares)
            launch = partial(machine.run, at_once=jobs or len(shares))
        else:
            slurm = held.enter_context(closing(SlurmLauncher(rules.slurm, out / "logs")))
            launch = partial(slurm.run, at_once=jobs)
        held.callback(hold(out, "another comparison is running").release)
        _keep_earlier(out, plan)
        plan.write(out)
        scheduling.forget_failures(plan, out)
        with Progress(plan.measure(rules)[0].on("val") if progress else None) as shown:
            run = partial(scheduling.run_chains, launch=launch, progress=shown)
            variants, first, most = len(plan.variants), plan.asked.first, len(plan.seeds)
            seeds = f"{first} to {most}" if plan.adaptive else most
            scales = f", scales: {len(plan.scales)}" if rules.scales else ""
            named = variants // len(plan.scales)
            shown.say(f"Comparing in {out} (variants: {named}{scales}, seeds: {seeds})")
            while chains := scheduling.tuning_chains(plan, out):
                run(chains, later=variants * first, possible=variants * (most - first))
                if not planner.widen(plan):
                    break
                plan.write(out)
            counts, tried = [first] * variants, []
            while counts not in tried:
                further = sum(most - count for count in counts if count == max(counts))
                run(scheduling.seed_chains(plan, out, counts), possible=further)
                tried.append(counts)
                counts = seeds_wanted(out, plan, rules) if plan.adaptive else counts
            if local and machine.gpus:
                sharing.record_paces(scheduling.every_job(plan, out), machine, shown.say)
            if rules.deployment:  # one at a time, so that no latency includes a neighbour's work
                run(scheduling.timing_chains(plan, out), launch=partial(launch, at_once=1))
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

    planner, plan = _plan(rules, out, local=launcher == "local")
    at_once, threads = jobs or 1, rules.slurm.cores
    if planner.local:
        shares = scheduling.share_machine(plan, jobs, _earlier_shares(out))
        at_once, threads = jobs or len(shares), shares[0].threads
    seconds: dict[str, float] = {}
    runs: dict[str, dict[str, Any]] = {}
    load = 0.0
    chains = [*scheduling.tuning_chains(plan, out), *scheduling.seed_chains(plan, out, guess=True)]
    on_trunks = [job for chain in chains for job in chain if job.trunk]
    for chain in chains:
        for job in (job for job in chain if job.folder not in runs):
            stage, done = Path(job.folder).name.rpartition("-seed")[0], job.done
            if not done and stage not in seconds:
                seconds[stage] = estimate_seconds(planner.setups[stage], threads)
            own = _own_share(job, on_trunks, planner.setups[stage].run.train.schedule)
            needed = 0 if done else TRIAL_SECONDS + own * seconds[stage] / job.devices
            runs[job.folder] = {
                "name": job.title,
                "folder": job.folder,
                "done": done,
                "seconds": needed,
            }
            load += needed * (1 if jobs else job.devices) / at_once
    longest = max(run["seconds"] for run in runs.values())
    return Preview(list(runs.values()), at_once, START_SECONDS + max(load, longest))


def _own_share(job: "Job", on_trunks: list["Job"], schedule: "Schedule") -> float:
    """The share of a job's steps that is left after it branches from a shorter one."""
    if not (job.trunk and job.steps):
        return 1
    shorter = (it.steps for it in on_trunks if it.trunk == job.trunk and it.steps)
    longest = max((steps for steps in shorter if steps < job.steps), default=0)
    return 1 - schedule.trunk(longest) / job.steps


def report(
    folder: str | Path, overrides: Mapping[str, Any] | None = None, write: bool = True
) -> "Comparison":
    """Judges the stored trials, anew under `overrides`, and writes the report if `write`."""
    folder = Path(folder).expanduser()
    plan = Plan.read(folder)
    judging = parse(Judging, plan.judging | with_own_margin(overrides))
    from tzoo.comparison.gathering import gather
    from tzoo.comparison.report.comparison import Comparison
    from tzoo.comparison.report.files import write_report

    if plan.inherited is not None:
        from tzoo.comparison.migration import score_stored_models

        score_stored_models(folder, plan)
    results = gather(folder, plan, judging)
    if write:
        write_report(results)
    return Comparison(results)


def _check(out: Path, jobs: int | None, launcher: str) -> None:
    if launcher not in LAUNCHERS:
        raise TzooError(f"no launcher named '{launcher}'. {suggest(launcher, LAUNCHERS)}")
    if jobs is not None and jobs < 1:
        raise TzooError(f"jobs: expected at least 1 (got {jobs}).")
    COMPARISON.check(out)


def _plan(rules: Experiment, out: Path, local: bool) -> tuple["Planner", Plan]:
    """The plan, with what earlier commands in the folder have settled."""
    from tzoo.comparison.planning import Planner

    before = Plan.read(out) if COMPARISON.is_at(out) else None
    released = before if before and before.inherited is not None else None
    planner = Planner(rules, out, local, released)
    plan = planner.plan()
    if released and not plan.inherited:  # another experiment, which gets today's defaults
        planner = Planner(rules, out, local)
        plan = planner.plan()
    while planner.widen(plan):
        pass
    for advice in ladder_advice(plan.experiment):  # while a change of mind still costs nothing
        logging.getLogger("tzoo").warning(advice)
    if before:
        seen = [before.as_earlier()] if _was_seen(out, before) else []
        plan.earlier = before.earlier + [each for each in seen if each not in before.earlier]
    return planner, plan


def _was_seen(out: Path, plan: Plan) -> bool:
    """Whether the plan could have shown a verdict: two variants finished their first seeds."""
    chosen = filter(None, (Search.read(out, plan, variant).chosen for variant in plan.variants))
    seeds = plan.seeds[: plan.asked.first]
    return sum(all(Trial.read(out, it, seed).finished for seed in seeds) for it in chosen) > 1


def _earlier_shares(out: Path) -> int:
    return Plan.read(out).shares if COMPARISON.is_at(out) else 0


def _keep_earlier(out: Path, plan: Plan) -> None:
    """A report that the new one will not contain moves to `earlier/`. Trials are never removed."""

    def folders(of: Plan) -> set[str]:
        return {recipe.stages[-1].folder(seed) for recipe in of.recipes for seed in of.seeds}

    if (out / "results.json").exists() and not folders(Plan.read(out)) <= folders(plan):
        numbers = [int(each.name) for each in out.glob("earlier/*") if each.name.isdigit()]
        archive_report(out, out / "earlier" / str(max(numbers, default=0) + 1))
