"""The flags, the reading and the printing that the benchmarks share."""

import argparse
import csv
import json


def benchmark_parser(description):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("--json", action="store_true", help="print one object per instance, a line each")
    return flags


def read_rows(path):
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [
            {key: (value or "").strip() for key, value in row.items() if key} for row in csv.DictReader(file)
        ]


def plain_line(row):
    figures = (f"{key} {value}" for key, value in row.items() if key != "instance")
    return f"{row['instance']}: {', '.join(figures)}"


def print_rows(rows, as_json, line=plain_line):
    """Print each row as it comes. The result is an exit status: 1 if some row's `met` is false."""
    met = True
    for row in rows:
        met &= bool(row.get("met", True))
        print(json.dumps(row) if as_json else line(row), flush=True)
    return int(not met)
