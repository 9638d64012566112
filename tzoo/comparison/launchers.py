"""Where jobs run: on this machine's cores or GPUs, or on a Slurm cluster."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tzoo.comparison.experiment import Slurm
from tzoo.core.errors import TzooError

if TYPE_CHECKING:
    from tzoo.comparison.devices import DeviceSet
    from tzoo.comparison.job import Job

Endings = Iterator[tuple["Job", str]]
"""Each job as it ends, with the reason to give if it left no outcome of its own."""

POLL_SECONDS = 0.5


class LocalLauncher:
    """Starts its server at once, so that the imports overlap with planning."""

    def __init__(self) -> None:
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.server = subprocess.Popen(
            [sys.executable, "-P", "-m", "tzoo.comparison.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # looks for GPUs without starting CUDA
            },
        )
        self.busy = False

    def run(self, jobs: "list[Job]", shares: "list[DeviceSet]", at_once: int) -> Endings:
        assert self.server.stdin and self.server.stdout
        request = {"jobs": jobs, "shares": shares, "at_once": at_once}
        self.busy = True
        try:
            print(json.dumps(request, default=asdict), file=self.server.stdin, flush=True)
            for _ in jobs:
                index, code = map(int, next(filter(str.strip, self.server.stdout)).split())
                yield jobs[index], _explain(code)
        except (BrokenPipeError, StopIteration):
            self.errors.seek(0)
            last_words = self.errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise TzooError(
                f"the process that starts trials ended early: {last_words or 'it was killed'}. "
                "Run the command again to resume."
            ) from None
        self.busy = False

    def close(self) -> None:
        """Returns once running trials have saved their checkpoints and ended."""
        assert self.server.stdout
        if not self.busy:
            self.server.kill()
        self.server.stdout.close()
        self.server.stdout = None
        self.server.communicate()
        self.errors.close()


class SlurmLauncher:
    """Submits job arrays through submitit and waits for them."""

    def __init__(self, options: Slurm, logs: Path) -> None:
        try:
            import submitit
        except ImportError:
            raise TzooError("--launcher slurm needs submitit: pip install submitit") from None
        if not shutil.which("sbatch"):
            raise TzooError("--launcher slurm: there is no sbatch here. Run on the login node.")
        self.options = options
        self.executor = submitit.AutoExecutor(logs, cluster="slurm")
        self.queued: dict[submitit.Job, Job] = {}

    def run(self, jobs: "list[Job]", at_once: int | None) -> Endings:
        import submitit

        options = self.options
        for devices in sorted({job.devices for job in jobs}):
            wanted = {
                "name": "tzoo",
                "timeout_min": options.minutes,
                "cpus_per_task": options.cores * devices,
                "gpus_per_node": devices if options.gpus else None,
                "mem_gb": options.memory_gb,
                "slurm_partition": options.partition,
                "slurm_account": options.account,
                "slurm_array_parallelism": at_once,
                "slurm_additional_parameters": options.sbatch,
            }
            self.executor.update_parameters(**{k: v for k, v in wanted.items() if v})
            alike = [job for job in jobs if job.devices == devices]
            # submitit queues a FunctionSequence again when its time runs out or it is preempted.
            calls = [submitit.helpers.FunctionSequence() for _ in alike]
            for call, job in zip(calls, alike, strict=True):
                call.add(job)
            try:
                self.queued |= dict(zip(self.executor.submit_array(calls), alike, strict=True))
            except submitit.core.utils.FailedJobError as error:
                raise TzooError(f"Slurm refused the trials. Mend 'slurm' for: {error}") from None
        while self.queued:
            time.sleep(POLL_SECONDS)
            for ended in [each for each in self.queued if each.done()]:
                reason = (
                    f"Slurm job {ended.job_id} ended without a result; see {ended.paths.stderr}"
                )
                yield self.queued.pop(ended), reason

    def close(self) -> None:
        for queued in self.queued:
            queued.cancel(check=False)


def _explain(code: int) -> str:
    if code >= 0:
        return f"its process exited with code {code}"
    cause = "; perhaps memory ran out, so try fewer --jobs" if code == -9 else ""
    return f"its process was ended by a signal ({signal.strsignal(-code)}){cause}"
