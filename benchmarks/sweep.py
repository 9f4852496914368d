"""One sweep of 200 points of BERT beside 200 separate commands, which must take ten times as long.

    python benchmarks/sweep.py [ZOO_DIR] [--json] [--sample N | --all]

It needs bert-base.onnx from benchmarks/zoo.py. By default 12 of the separate commands are timed, drawn at
random, and their mean stands for all. Two are also checked against their rows. Run nothing else meanwhile.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rows import benchmark_parser, print_rows

TARGET_RATIO = 10
GRIDS = {
    "5 devices x 8 batches x 5 lengths": (
        ("t4", "l4", "a40", "a100-sxm-80gb", "h100-sxm"),
        [2**power for power in range(8)],
        (32, 64, 128, 256, 512),
    ),
    # No two points share a binding.
    "1 device x 40 batches x 5 lengths": (("l4",), range(1, 41), (32, 64, 128, 256, 512)),
}


def timed(*arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "forerun", *map(str, arguments)]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return time.perf_counter() - start, output


def point_flags(row):
    return "--on", row["device"], "--dim", f"batch={row['batch']}", "--dim", f"seq={row['seq']}"


def agrees(model, row):
    predicted = json.loads(timed("predict", model, *point_flags(row), "--json")[1])
    return all(row[key] == predicted[key] for key in row.keys() & predicted.keys())


def instance(model, name, sample):
    devices, batches, lengths = GRIDS[name]
    flags = [part for device in devices for part in ("--on", device)]
    for dim, sizes in (("batch", batches), ("seq", lengths)):
        flags += ["--dim", f"{dim}={','.join(map(str, sizes))}"]
    seconds, output = timed("sweep", model, *flags, "--json")
    rows = json.loads(output)["rows"]
    drawn = random.Random(0).sample(rows, min(sample or len(rows), len(rows)))
    # Without --json, which would make the separate commands slower.
    each_s = statistics.mean(timed("predict", model, *point_flags(row))[0] for row in drawn)
    ratio = each_s * len(rows) / seconds
    equal = all(agrees(model, row) for row in drawn[:2]) and not any(row["error"] for row in rows)
    return {
        "instance": name,
        "points": len(rows),
        "seconds": round(seconds, 2),
        "commands_timed": len(drawn),
        "seconds_per_command": round(each_s, 2),
        "speed_ratio": round(ratio, 1),
        "rows_equal_predict": equal,
        "met": equal and ratio >= TARGET_RATIO,
    }


def main():
    parser = benchmark_parser(__doc__)
    parser.add_argument("zoo", nargs="?", type=Path, default=Path("zoo"))
    parser.add_argument("--sample", type=int, default=12, help="the separate commands to time")
    parser.add_argument("--all", action="store_true", help="time all 200")
    arguments = parser.parse_args()
    model = arguments.zoo / "bert-base.onnx"
    timed("predict", model, "--on", "t4", "--dim", "seq=8")  # compiles the kernels, if they are not yet
    sample = None if arguments.all else arguments.sample
    return print_rows((instance(model, name, sample) for name in GRIDS), arguments.json)


if __name__ == "__main__":
    sys.exit(main())
