"""Runs the CUDA tests and the GPU benchmarks offline, in parts of under ten minutes each.

Without names it runs all parts and starts the file anew. With names it adds to the file: `tests`
then goes on with the tests that the file lacks.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch

from tzoo.ops.hardware import default_device, usable_cpus

FOLDER = Path(__file__).resolve().parent
BENCHMARKS = ("training", "packed", "window", "decoding", "comparison", "images")
LIMIT_SECONDS = 570
LAST_START_SECONDS = 360  # a test that has begun by then has the rest of the part to end
OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}


class Results(dict[str, Any]):
    """The one file: `machine`, `tests` by name, `figures` by part, and `failures` by part."""

    def __init__(self, file: Path) -> None:
        empty = {"machine": {}, "tests": {}, "figures": {}, "failures": {}}
        super().__init__(json.loads(file.read_text()) if file.exists() else empty)
        self.file = file

    def save(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps(self, indent=1))

    def tests_that_are(self, *outcomes: str) -> list[str]:
        return [name for name, outcome in self["tests"].items() if outcome in outcomes]


class SomeTests:
    """A pytest plugin that runs the tests which are still due, until the part's time is up."""

    def __init__(self, results: Results) -> None:
        self.results, self.began = results, time.monotonic()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        tests = self.results["tests"]
        items[:] = [item for item in items if tests.setdefault(item.nodeid, "due") == "due"]
        self.results.save()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.results["tests"][nodeid] = "unfinished"  # which it stays if it hangs or crashes
        self.results.save()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.results["tests"][report.nodeid] = report.outcome
            self.results.save()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Any:
        if time.monotonic() - self.began > LAST_START_SECONDS:
            pytest.exit("the rest is left to the next part", pytest.ExitCode.OK)
        return (yield)


def run_part(*arguments: object) -> str | None:
    """Runs a script in a new process. Returns what went wrong, if anything."""
    command = [sys.executable, *map(str, arguments)]
    part = psutil.Popen(command, env=os.environ | OFFLINE, cwd=FOLDER.parents[1])
    try:
        code = part.wait(LIMIT_SECONDS)
    except psutil.TimeoutExpired:
        for process in [*part.children(recursive=True), part]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return f"it was stopped after {LIMIT_SECONDS} s"
    return f"it exited with code {int(code)}" if code else None


def run_tests(file: Path, all_of_them: bool) -> str | None:
    due, failure = None, None
    while due != [] and (all_of_them or due is None):
        failure = run_part(__file__, "--json", file, "--inside-tests") or failure
        before, due = due, Results(file).tests_that_are("due")
        if due == before:  # pytest does not get as far as a test
            break
    if failed := Results(file).tests_that_are("failed", "unfinished"):
        return f"{len(failed)} did not pass, such as {failed[0]}"
    return failure


def run_benchmark(name: str, file: Path, options: Sequence[str]) -> str | None:
    chosen = [name] if name == "images" else ["gpu", "--only", f"^{name}$"]
    with tempfile.TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures.json")
        failure = run_part(FOLDER / "run.py", *chosen, "--json", figures, *options)
        results = Results(file)
        results["figures"][name] = json.loads(figures.read_text()) if figures.exists() else []
    results.save()
    return failure


def machine(toy: bool) -> dict[str, Any]:
    card = torch.cuda.get_device_name() if default_device().type == "cuda" else None
    if not (card or toy):
        sys.exit("PyTorch sees no CUDA device that it can use. --toy runs this code on a CPU.")
    return {"card": card, "torch": torch.__version__, "cpus": usable_cpus(), "toy": toy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("tests", *BENCHMARKS)
    parser.add_argument("names", nargs="*", metavar="PART", help=f"of: {', '.join(parts)}")
    parser.add_argument("--json", type=Path, default=Path("runs/gpu.json"), metavar="FILE")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that all of it runs")
    parser.add_argument("--peak-tflops", type=float, help="the card's, if it is no H100 SXM")
    parser.add_argument("--inside-tests", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    file = given.json.resolve()
    if given.inside_tests:
        code = pytest.main(["-q", "-m", "gpu"], [SomeTests(Results(file))])
        sys.exit(0 if code == pytest.ExitCode.NO_TESTS_COLLECTED else code)
    for name in set(given.names) - {*parts}:
        parser.error(f"no part is named '{name}'. Choose from: {', '.join(parts)}")
    found = machine(given.toy)
    if not given.names or Results(file)["machine"] != found:  # a file is about one machine
        file.unlink(missing_ok=True)
    (results := Results(file)).update(machine=found)
    results.save()
    options = ["--toy", "--turns", "1"] * given.toy
    options += ["--peak-tflops", given.peak_tflops] if given.peak_tflops else []
    for name in given.names or parts:
        if name == "tests":
            failure = run_tests(file, all_of_them=not given.names)
        else:
            failure = run_benchmark(name, file, options)
        results = Results(file)
        results["failures"][name] = failure
        results.save()
    if due := results.tests_that_are("due"):
        print(f"{len(due)} tests are left: run the part 'tests' again.")
    print(f"The results are in {given.json}.")
    sys.exit(
        "\n".join(f"{name}: {why}" for name, why in results["failures"].items() if why) or None
    )


if __name__ == "__main__":
    main()
