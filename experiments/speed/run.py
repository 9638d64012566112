"""Races tzoo beside its peers, and sums up which targets are met.

"tzoo" is at its defaults. A "tuned" peer has bf16 autocast, torch.compile and fused AdamW; a "bf16"
one is the same without torch.compile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import training
from architectures import architectures, growth
from figures import Figure, Settings
from gpu import gpu
from harness import spread
from images import images
from shapes import shapes
from startup import startup

from tzoo.cli.output import print_table

TARGETS = (
    training.decoder,
    training.masked_lm,
    training.vit,
    training.seq2seq,
    training.window,
    training.loop,
)
BENCHMARKS = {
    each.__name__: each for each in (*TARGETS, architectures, growth, images, startup, shapes, gpu)
}
SCRIPTS = (
    "chat_tuning",
    "corpus",
    "downstream",
    "embeddings",
    "fine_tuning",
    "generation",
    "image_recipe",
    "int8",
    "large_images",
    "llama_cpp",
    "long_inputs",
    "recipes",
    "releases",
    "shakespeare",
    "sparse_encoders",
    "speculation",
    "window_attention",
)


def parse() -> argparse.Namespace:
    listed = [f"  {name:<10} {each.__doc__.splitlines()[0]}" for name, each in BENCHMARKS.items()]
    scripts = f"scripts of this folder, with their defaults:\n  {' '.join(SCRIPTS)}"
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["names:", *listed, "", scripts]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option, targets = parser.add_argument, [each.__name__ for each in TARGETS]
    option("names", nargs="*", metavar="NAME", default=targets, help="by default, up to loop")
    only = "contenders, as in 'tzoo|tuned$'; in loop, startup, shapes and gpu, cases"
    option("--only", metavar="REGEX", default="", help=only)
    option("--turns", type=int, metavar="N")
    option("--json", type=Path, metavar="FILE", help="also write the figures there")
    option("--whole-epoch", action="store_true", help="seq2seq: time every step of the epoch")
    option("--toy", action="store_true", help="tiny sizes, to see that everything runs")
    peak = "gpu: its dense bf16 peak; by default an H100 SXM's"
    option("--peak-tflops", type=float, metavar="N", default=Settings.peak_tflops, help=peak)
    given = parser.parse_args()
    for name in set(given.names) - {*BENCHMARKS, *SCRIPTS}:
        parser.error(f"nothing is named '{name}'. --help lists the names")
    if given.turns is not None and given.turns < 1:
        parser.error("--turns must be at least 1")
    return given


def summarize(figures: list[Figure]) -> None:
    def mark(figure: Figure, value: float | None) -> str:
        return f"{'≤' if figure.at_most else '≥'}{value:g}" if value else ""

    rows = [
        (f.work, spread(f.values, f.unit), f.against, mark(f, f.must), mark(f, f.goal), f.met)
        for f in figures
    ]
    print_table(("work", "median (range)", "against", "must", "goal", "met"), rows, "Summary")


def main() -> None:
    options = vars(parse())
    names, file = options.pop("names"), options.pop("json")
    figures, failures = [], []
    for name in names:
        try:
            if name in SCRIPTS:
                subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
                continue
            with tempfile.TemporaryDirectory() as scratch:
                for figure in BENCHMARKS[name](Settings(Path(scratch), **options)):
                    figures.append(figure)
                    if file:
                        found = [asdict(each) | {"met": each.met} for each in figures]
                        file.write_text(json.dumps(found, indent=1))
        except (RuntimeError, subprocess.CalledProcessError) as error:  # the rest can still run
            failures.append(f"{name}: {error}")
    if figures:
        summarize(figures)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
