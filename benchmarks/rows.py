"""The flags and the printing that the benchmarks share."""

import argparse
import json


def benchmark_parser(description):
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("--json", action="store_true", help="print one object per instance, a line each")
    return flags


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
