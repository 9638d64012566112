"""Which runs of a plan are still to do, in what order, and how many at once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from tzoo.comparison.changes import describe
from tzoo.comparison.devices import APPLE_GPU, DeviceSet, divide, physical_cores, visible_gpus
from tzoo.comparison.experiment import TUNING_SEED
from tzoo.comparison.job import Job
from tzoo.comparison.launchers import Endings
from tzoo.comparison.plan import Plan, TrialRecipe, Variant
from tzoo.comparison.progress import Progress
from tzoo.comparison.sharing import trials_per_gpu, why_alone
from tzoo.comparison.trials import Outcome, Search
from tzoo.core import handover
from tzoo.core.errors import TzooError
from tzoo.training.memory import host_limit

PROCESS_BYTES = 500e6

Chain = list[Job]
"""The stages of one trial."""


def tuning_chains(plan: Plan, out: Path) -> list[Chain]:
    searching = [variant for variant in plan.variants if plan.tuned_by and not variant.tuned_at]
    recipes = [(variant, recipe) for variant in searching for recipe in variant.recipes]
    registry = handover.pack()
    return [
        _chain(plan, out, variant, recipe, TUNING_SEED, registry) for variant, recipe in recipes
    ]


def seed_chains(
    plan: Plan, out: Path, counts: Sequence[int] | None = None, guess: bool = False
) -> list[Chain]:
    """Lists trials seed by seed, so that partial results are paired and speed drift is shared.

    `counts` holds how many seeds each variant gets; by default, those that all of them get. With
    `guess`, a variant whose tuning has not ended stands with its first recipe.
    """
    counts, registry = counts or [plan.asked.first] * len(plan.variants), handover.pack()
    chosen = [Search.read(out, plan, variant).chosen for variant in plan.variants]
    return [
        _chain(plan, out, variant, recipe or variant.recipes[0], seed, registry)
        for index, seed in enumerate(plan.seeds)
        for variant, recipe, count in zip(plan.variants, chosen, counts, strict=True)
        if (recipe or guess) and index < count
    ]


def forget_failures(plan: Plan, out: Path) -> None:
    """Resets the runs that failed under an earlier command, so that they are retried."""
    stages = {stage.name: stage for recipe in plan.recipes for stage in recipe.stages}
    for stage, seed in itertools.product(stages.values(), [*plan.seeds, TUNING_SEED]):
        outcome = Outcome.read(folder := out / stage.folder(seed))
        if (fresh := outcome.without_failures()) != outcome:
            fresh.write(folder)


def every_job(plan: Plan, out: Path) -> list[Job]:
    """The stages of the trials of all seeds, whether they have run or not."""
    return [job for chain in _all_chains(plan, out) for job in chain]


def timing_chains(plan: Plan, out: Path) -> list[Chain]:
    """The last stage of each finished trial again, to time its model on one device."""
    lasts = (chain[-1] for chain in _all_chains(plan, out))
    finished = (job for job in lasts if job.outcome.status == "finished")
    return [[replace(job, title=f"{job.title}, timing", devices=1, timed=True)] for job in finished]


def _all_chains(plan: Plan, out: Path) -> list[Chain]:
    return seed_chains(plan, out, [len(plan.seeds)] * len(plan.variants))


def _chain(
    plan: Plan, out: Path, variant: Variant, recipe: TrialRecipe, seed: int, registry: str
) -> Chain:
    tuning = seed == TUNING_SEED
    title = f"{variant.title}, {f'tuning {describe(recipe.point)}' if tuning else f'seed {seed}'}"
    chain: Chain = []
    for number, stage in enumerate(recipe.stages, 1):
        last = number == len(recipe.stages)
        config = stage.config | {"train": stage.config["train"] | {"seed": seed}}
        if chain:
            config["model"] = config["model"] | {"from": chain[-1].folder}
        scored_further = last and (not tuning or "@" in str(plan.tuned_by))
        job = Job(
            title=title + (f", stage {number}" if len(recipe.stages) > 1 else ""),
            config=config,
            folder=str(out.resolve() / stage.folder(seed)),
            log=str(out.resolve() / stage.log(seed)),
            devices=stage.devices,
            lengths=plan.eval_lengths if scored_further else [],
            prompts=plan.prompts if last and seed == plan.seeds[0] else None,
            benchmarks=plan.benchmarks if last and not tuning else None,
            steps=stage.steps,
            inputs=stage.inputs,
            follows_a_stage=bool(chain),
            trunk=stage.trunk and f"{stage.trunk}-seed{seed}",
            registry=registry,
        )
        chain.append(job)
    return chain


def share_machine(plan: Plan, jobs: int | None, earlier: int) -> list[DeviceSet]:
    """Divides the machine into one device set for each trial device that can run at once.

    `jobs` decides the count if given, and else the trials and memory do. A CPU keeps its `earlier`
    count, since the threads of a trial decide its rounding.
    """
    stages = [stage for recipe in plan.recipes for stage in recipe.stages]
    on_cpu = all(stage.config["train"]["accelerator"] == "cpu" for stage in stages)
    cores, gpus = physical_cores(), [] if on_cpu else visible_gpus()
    widest = max(stage.devices for stage in stages)
    if gpus == [APPLE_GPU] and widest > 1:  # such trials run on the CPU
        gpus = []
    due = len(plan.variants) * plan.asked.first * widest
    if jobs:
        count = jobs * widest
    elif gpus:
        count = max(min(due, len(gpus) * trials_per_gpu(stages, len(cores), len(gpus))), widest)
    else:
        each = PROCESS_BYTES + max(stage.memory_bytes for stage in stages)
        fitting = int(min(psutil.virtual_memory().available, host_limit()) // each)
        count = max(min(earlier or min(fitting, due), len(cores)), widest)
    if 0 < len(gpus) < count and (reason := why_alone(stages)):
        raise TzooError(
            f"{count} trials or devices at once need as many GPUs, as {reason}, and there are "
            f"{len(gpus)}. Lower --jobs or train.devices."
        )
    return divide(cores, gpus, count)


def run_chains(
    chains: list[Chain],
    launch: Callable[[list[Job]], Endings],
    progress: Progress,
    later: int = 0,
    possible: int = 0,
) -> None:
    """Runs each stage of the trials in turn. A run that several trials share is done once.

    `later` more trials will follow these, and `possible` more may.
    """
    chains = [it for it in chains if all(job.outcome.status != "failed" for job in it)]
    progress.expect((job for chain in chains for job in chain), later, possible)
    for wave in _waves(chains):
        for job, reason in launch(wave):
            if not job.done and job.outcome.status != "failed":
                replace(job.outcome, status="failed", message=reason, result={}).write(
                    Path(job.folder)
                )
            progress.ended(job)


def _waves(chains: list[Chain]) -> Iterator[list[Job]]:
    for depth in range(max(map(len, chains), default=0)):
        due: dict[str, Job] = {}
        for chain in (chain for chain in chains if depth < len(chain)):
            job, ready = chain[depth], all(j.outcome.status == "finished" for j in chain[:depth])
            # If a run is both an earlier stage and a last one, keep the last: it scores more.
            if ready and not job.done and (job.folder not in due or job is chain[-1]):
                due[job.folder] = job
        # Jobs on one trunk go by rising budget, so that each branches from the one before.
        trunks: dict[str, list[Job]] = {}
        for job in due.values():
            trunks.setdefault(job.trunk or job.folder, []).append(job)
        rising = (sorted(jobs, key=lambda job: job.steps or 0) for jobs in trunks.values())
        for turn in itertools.zip_longest(*rising):
            yield list(filter(None, turn))
