"""Serving engines, against public measurements and with other tools' errors beside.

    python benchmarks/serving.py DIR [--json] [--refit] [--write]

DIR holds runs.csv and configs/, and may hold memory.csv, peers.csv and traces/. Without a flag, every row is
predicted with the constants that ship. --refit fits them again with each series left out, which gives the
figures to publish. --write then replaces the shipped constants. A row that fails counts as 100% off.
"""

import json
import logging
import sys
from pathlib import Path

from rows import benchmark_parser, read_rows
from served_runs import runs as measured
from served_runs import scoring

import forerun

CONSTANTS = Path(__file__).parents[1] / "src/forerun/hardware/serving_runs.json"


def predicted_run(row, folder):
    try:
        answer = measured.serve(row, folder)
    except Exception as error:
        print(f"{row['id']}: {error}", file=sys.stderr)
        return scoring.figures(row)
    means = answer.tpot_ns.get("mean"), answer.ttft_ns["mean"], answer.duration_ns
    return scoring.figures(row, means, answer.ranges)


def predicted_memory(row, folder):
    try:
        answer = measured.serve(row, folder)
    except forerun.InputError as error:
        print(f"{row['id']}: {error}", file=sys.stderr)
        answer = error  # one that has no room says how much it lacks
    sizes = {"weights_gib": "weight_bytes", "kv_gib": "cache_bytes"}
    return {"id": row["id"]} | {
        key: getattr(answer, name) / 2**30 if hasattr(answer, name) else None for key, name in sizes.items()
    }


def main():
    parser = benchmark_parser(__doc__)
    parser.add_argument("folder", type=Path)
    for flag in ("--refit", "--write"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("forerun").setLevel(logging.ERROR)
    folder = arguments.folder
    rows, memory, peers = (read_rows(folder / f"{name}.csv") for name in ("runs", "memory", "peers"))
    if arguments.refit or arguments.write:
        from served_runs.refitting import refit, runs_of

        constants = refit(runs_of(rows, folder), rows, peers, folder)
        if arguments.write:
            rounded = {name: float(f"{value:.4g}") for name, value in sorted(constants.items())}
            CONSTANTS.write_text(json.dumps(rounded, indent=1) + "\n")
        return
    found = [predicted_run(row, folder) for row in rows]
    sizes = [predicted_memory(row, folder) for row in memory]
    if arguments.json:
        shown = ({key: value for key, value in each.items() if key != "ranges"} for each in found + sizes)
        print(*map(json.dumps, shown), sep="\n")
    else:
        scoring.report("With the shipped constants", rows, found, peers)
        scoring.report_memory(memory, sizes)


if __name__ == "__main__":
    main()
