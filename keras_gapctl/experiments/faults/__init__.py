"""`gapctl bench faults`: recovery from bad batches and kills, and memory over a long run."""

import argparse
from pathlib import Path

from keras_gapctl.experiments.faults import injection, kills, memory
from keras_gapctl.experiments.store import Store


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("gapctl bench faults", description=__doc__)
    parser.add_argument("part", choices=["inject", "kill", "memory"])
    parser.add_argument("--seeds", type=int, default=13, help="inject: four faults for each")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument(
        "--controller", choices=list(memory.BUILDERS), default="saddle-gap", help="for memory"
    )
    parser.add_argument("--steps", type=int, help="default: 3,000; for memory 200,000")
    parser.add_argument(
        "--out", type=Path, default=Path("bench/faults"), help="caches finished runs"
    )
    options = parser.parse_args(argv)
    if options.part == "inject":
        injection.report_faults(Store(options.out), options.seeds, options.steps or 3000)
    elif options.part == "kill":
        print(kills.measure_kills(options.kills, options.steps or 3000))
    else:
        memory.report_memory(options.controller, options.steps or 200_000)
