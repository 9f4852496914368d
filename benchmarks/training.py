"""Step times and peak memory of published training runs, against predictions with the constants that ship.

    python benchmarks/training.py DIR [--json]     every row of DIR/runs.csv and DIR/layouts.csv
    python benchmarks/training.py DIR --leave-out  fit again with each model, and each source, left out
    python benchmarks/training.py DIR --fit        fit to all rows, and write the constants that ship

DIR holds runs.csv, perhaps layouts.csv with the same columns and peers.csv, and the config.json files that
the rows name. `software` and `arguments` show which columns are read.

A row is predicted from its configuration, devices, layout and software alone. A refused one is 100% off.
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import mean, median

from rows import benchmark_parser, read_rows

import forerun

GIB = 2**30
USABLE = 0.92  # of a network's nominal rate, as in the networks of the catalogue
RACK_SCALE = ("gb200", "gb300")  # their NVLink spans a rack, as the catalogue knows
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
TORCH_RELEASES = {(2023, 10): "2.1", (2024, 1): "2.2", (2024, 4): "2.3", (2024, 7): "2.4", (2024, 10): "2.5"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
RECOMPUTE = {"attention": "selective", "selective-op": "selective", "every-2nd-layer": "full"}
TARGETS = {"dense": 10, "experts": 20, "memory": 10, "allocated": 3, "across": 3, "within": 8}


def number(row, column, default=None):
    return float(row[column]) if row.get(column) else default


def software(row):
    """The engine, from the framework's name and date, with what that framework always turns on."""
    name = row["framework"].lower()
    year = int(found[0]) if (found := re.search(r"20\d\d", name)) else 9999
    month = next(
        (index for index, text in enumerate(MONTHS, 1) if f"({text}" in name), 1 if "early" in name else 6
    )
    if "megatron" in name or "nemo" in name:
        if "nemo" in name or "bridge" in name:
            return {"engine": "nemo"}
        version = "" if "core" in name else "@3.0" if "-lm" in name and year > 2021 else "@2.4"
        return {"engine": f"megatron{version}"}
    version = max((each for date, each in TORCH_RELEASES.items() if date < (year, month)), default="2.0")
    version = max(version, "2.4") if "fsdp2" in name else min(version, "2.3") if "fsdp1" in name else version
    engine = "compiled" if row["compiled"] == "1" else "fsdp" if row["sharding"] != "none" else "eager"
    options = {"engine": f"{engine}@{version}"}
    options |= {"gradient_dtype": "float32"} if "fsdp2" in name else {}
    if "torchtitan" in name:  # it began with a fused norm, and did not compile its loss at first
        options |= {"fused_norms": (year, month) < (2024, 7), "loss": "plain" if year < 2025 else None}
    return options | ({"loss": "fused"} if "foundry" in name or "torchtune" in name else {})


def arguments(row, folder):
    sizes = {axis: int(number(row, axis, 1)) for axis in ("dp", "tp", "pp", "cp", "ep")}
    options = software(row) | {
        "dims": {"batch": int(row["global_batch"]), "seq": int(row["seq"])},
        "dtype": DTYPES.get(row["precision"], "float8"),
        "master_weights": row["state"] != "bf16",
        "recompute": RECOMPUTE.get(row["recompute"], row["recompute"]),
        "attention": "unfused" if row["attention"] == "unfused" else "flash",
    }
    if row["recompute"] == "every-2nd-layer":
        options["recompute_layers"] = configuration(folder / row["config"])["num_hidden_layers"] // 2
    if row["adapter"]:
        kind, _, targets = row["adapter"].partition(":")
        options |= {"lora": int(number(row, "lora_rank", 16)), "lora_targets": targets}
        options["dtype"] = "int4" if kind == "qlora" else options["dtype"]
    if row["gpus"] == "1" and row["micro_batch"] == row["global_batch"]:
        return options
    is_hybrid = row["sharding"] == "hsdp"
    return (
        options
        | sizes
        | {
            "zero": 3 if is_hybrid else int(row["sharding"].removeprefix("zero").replace("none", "0")),
            "shard_size": int(row["gpus_per_node"]) if is_hybrid else None,
            "micro_batch": int(row["micro_batch"]) if row["micro_batch"] else None,
            "sequence_parallel": row["sp"] == "1",
            "overlap": row["overlap"] or "none",
            "schedule": row["schedule"],
            "virtual_stages": int(row["vpp"]) if row["vpp"] else None,
        }
    )


@cache
def configuration(path):
    return json.loads(path.read_text())


def has_experts(row, folder):
    return any("experts" in key and value for key, value in configuration(folder / row["config"]).items())


@lru_cache(maxsize=8)
def cluster(gpu, count, server, gigabits):
    """The text of a cluster file, or else what `--on` would be."""
    lines, like = [], gpu
    if gpu == "h100-96gb-500w":
        # Power goes with the cube of the clock, and the catalogue's H100 may draw 700 W.
        like, share = "h100-sxm", (500 / 700) ** (1 / 3)
        rates = forerun.load_cluster(like).devices[0].flops
        lines = ['memory = "95 GiB"', 'bandwidth = "2.4 TB/s"']
        lines += [f"flops.{dtype} = {rate * share}" for dtype, rate in rates.items()]
    elif not gigabits or count <= server or gpu in RACK_SCALE:
        return f"{count}x{gpu}" if count > 1 else gpu
    link = forerun.load_cluster(f"2x{like}").link(0, 1)
    lines = ["[[device]]", f'like = "{like}"', f"count = {count}", *lines]
    lines += [
        "[[tier]]",
        f"size = {server}",
        f"bandwidth = {link.bandwidth}",
        f'latency = "{link.latency_ns} ns"',
    ]
    if count > server:
        lines += ["[[tier]]", f"bandwidth = {(gigabits or 400) * USABLE * 1e9 / 8}", 'latency = "16 us"']
    return "\n".join(lines)


@lru_cache(maxsize=2)
def loaded(path, length):
    """Rows of one model share what is read and rewritten."""
    return forerun.load(f"hf:{path}", mode="train", dims={"batch": 1, "seq": length}).model


def predict(row, folder):
    on = cluster(row["gpu"], int(row["gpus"]), int(row["gpus_per_node"]), number(row, "net_gbit_per_gpu"))
    model = loaded(folder / row["config"], int(row["seq"]))
    with tempfile.TemporaryDirectory() as scratch:
        if "\n" in on:
            (path := Path(scratch, "cluster.toml")).write_text(on)
            on = path
        return forerun.predict(model, on, mode="train", **arguments(row, folder))


def figures(row, prediction):
    memory, ends = prediction.training.memory, prediction.latency_range_ns or (0, 0)
    peak = memory.reserved_bytes if row.get("memory_kind") == "reserved" else memory.allocated_bytes
    times = {"step_s": prediction.latency_ns / 1e9, "low": ends[0] / 1e9, "high": ends[1] / 1e9}
    return {"id": row["id"], **times, "peak_gib": peak / GIB, "fits": prediction.fits}


def predictions(rows, folder, work=None):
    """Each model's rows are predicted in one process, by `work(row, folder)`."""
    by_model = defaultdict(list)
    for row in rows:
        by_model[row["config"]].append(row)
    with ProcessPoolExecutor(min(os.cpu_count(), 4)) as pool:
        for results in pool.map(partial(predict_all, folder=folder, work=work or plain), by_model.values()):
            yield from results


def plain(row, folder):
    return figures(row, predict(row, folder))


def predict_all(rows, folder, work):
    results = []
    for row in rows:
        try:
            results.append(work(row, folder))
        except forerun.InputError as error:
            results.append({"id": row["id"], "step_s": None, "peak_gib": None, "error": str(error)})
    return results


def error(row, found, column="step_s"):
    """In percent."""
    return 100 * abs(found[column] / float(row[column]) - 1) if found[column] else 100


def by_source(rows, measure):
    sources = defaultdict(list)
    for row in rows:
        if (value := measure(row)) is not None:
            sources[row["source"]].append(value)
    return sources


def over_sources(sources):
    return mean(map(mean, sources.values())) if sources else float("nan")


def regrets(rows, found):
    """For each group, within a server or across: how far the layout predicted fastest is from the best."""
    groups, results = defaultdict(list), defaultdict(list)
    for row in (row for row in rows if row["group"]):
        groups[row["source"], row["group"]].append(row)
    for own in groups.values():
        chosen = min(own, key=lambda row: found[row["id"]]["step_s"] or float("inf"))
        best = min(float(row["step_s"]) for row in own)
        reach = "across" if int(chosen["gpus"]) > int(chosen["gpus_per_node"]) else "within"
        results[reach].append(100 * (float(chosen["step_s"]) / best - 1))
    return results


def report(title, rows, found, folder):
    """Prints the figures, and returns whether they meet their targets."""
    rows = [row for row in rows if row["step_s"]]
    errors = {
        kind: by_source(
            (row for row in rows if has_experts(row, folder) == bool(index)),
            lambda row: error(row, found[row["id"]]),
        )
        for index, kind in enumerate(("dense", "experts"))
    }
    peers = defaultdict(dict)
    for peer in read_rows(folder / "peers.csv"):
        if peer["error_pct"]:
            peers[peer["peer"]][peer["id"]] = abs(float(peer["error_pct"]))
    print(f"\n{title}\n{'step time, % off':24} rows  mean worst", *(f"{name:>13}" for name in peers))
    for kind, sources in errors.items():
        own = [row for row in rows if has_experts(row, folder) == (kind == "experts")]
        theirs = [by_source(own, lambda row, table=table: table.get(row["id"])) for table in peers.values()]
        for source, each in sources.items():
            others = (f"{mean(table[source]):13.1f}" if source in table else " " * 13 for table in theirs)
            print(f"{source:24}{len(each):5}{mean(each):6.1f}{max(each):6.0f}", *others)
        if sources:
            print(
                f"{kind + ', by source':29}{over_sources(sources):6.1f}{'':6}",
                *(f"{over_sources(t):13.1f}" for t in theirs),
            )
    results = {kind: over_sources(sources) for kind, sources in errors.items() if sources}

    for kind in ("allocated", "memory"):
        own = (
            row
            for row in rows
            if row["peak_gib"] and (row["memory_kind"] == "allocated") == (kind == "allocated")
        )
        if sources := by_source(own, lambda row: error(row, found[row["id"]], "peak_gib")):
            results[kind] = over_sources(sources)
            parts = ", ".join(
                f"{name} {mean(each):.1f}% (worst {max(each):.1f}%)" for name, each in sources.items()
            )
            print(
                f"peak memory, {'allocated' if kind == 'allocated' else 'other kinds'}: "
                f"{results[kind]:.1f}%; {parts}"
            )
    unfit = [row["id"] for row in rows if row["status"] == "ok" and not found[row["id"]].get("fits")]
    print(f"runs said not to fit: {len(unfit)}", *unfit[:12])
    ranged = [(row, own) for row in rows if (own := found[row["id"]])["step_s"]]
    held = over_sources(
        by_source(
            rows,
            lambda row: (
                found[row["id"]].get("low", 0) <= float(row["step_s"]) <= found[row["id"]].get("high", 0)
            ),
        )
    )
    width = median((own["high"] - own["low"]) / 2 / own["step_s"] for _, own in ranged)
    print(f"the range holds {held:.0%}, by source, with a median half-width of {width:.0%}")
    for reach, each in regrets(rows, found).items():
        results[reach] = mean(each)
        print(
            f"the layout predicted fastest, {reach} servers: {mean(each):.1f}% slower than the best, "
            f"{len(each)} groups, worst {max(each):.0f}%"
        )
    return (
        all(value <= TARGETS[name] for name, value in results.items())
        and not unfit
        and held >= 0.85
        and width < 0.25
    )


def main():
    flags = benchmark_parser(__doc__)
    flags.add_argument("folder", type=Path)
    flags.add_argument(
        "--leave-out", action="store_true", help="fit again without each model, and each source"
    )
    flags.add_argument(
        "--fit", action="store_true", help="fit to all rows, and write the constants that ship"
    )
    given = flags.parse_args()
    folder = given.folder.resolve()
    rows = read_rows(folder / "runs.csv") + read_rows(folder / "layouts.csv")
    if given.leave_out or given.fit:
        import fit_training

        return fit_training.main(rows, folder, writes=given.fit, as_json=given.json)
    found = {}
    for each in predictions(rows, folder):
        found[each["id"]] = each
        if given.json:
            print(json.dumps(each), flush=True)
    is_measured = any(row["step_s"] for row in rows)
    return (
        0
        if given.json or not is_measured
        else int(not report("With the constants that ship", rows, found, folder))
    )


if __name__ == "__main__":
    sys.exit(main())
