"""Predicted beside true latency and peak memory of transformers models in eager PyTorch, on this CPU.

    python benchmarks/torch_accuracy.py [--json] [--threads N] [--rounds N] [--only NAME ...]

Weights are random. True latency is the median of a plain loop, each model in a process of its own, taken in
turn with the passes of the calibration. True memory is every tensor that exists before a step, plus the rise
in resident memory during it; "live" is that rise alone. It needs Linux.
"""

import argparse
import gc
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import apart
import numpy as np

import forerun
from forerun.api.calibrating import fitted
from forerun.runtimes.calibration.calibrator import calibrator_named
from forerun.runtimes.calibration.model import CalibratedCosts
from forerun.runtimes.child import Child
from forerun.runtimes.timing import MEMORY_ENVIRONMENT, with_growth

MOST_MEAN_ERROR, MOST_MEMORY_ERROR = 0.15, 0.10
GROUPS = ("inference", "training", "set aside")
"""The last had no part in choosing the classes of kernel and their terms."""


class Case(NamedTuple):
    group: str
    configuration: dict
    dims: dict
    mode: str = "prefill"


def _sized(model_type, width, layers, heads, inner, **rest):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {"model_type": model_type, **sizes, "intermediate_size": inner, **rest}


_LLAMA = _sized("llama", 576, 30, 9, 1536, num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True)
_GPT2_SMALL = {"model_type": "gpt2", "n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": 8192}
_RESNET18 = {
    "model_type": "resnet",
    "layer_type": "basic",
    "depths": [2] * 4,
    "hidden_sizes": [64, 128, 256, 512],
}
CASES = {
    "BERT-base": Case("inference", {"model_type": "bert"}, {"seq": 128}),
    "GPT-2 prefill": Case("inference", {"model_type": "gpt2"}, {"seq": 96}),
    "Llama 135M decode": Case("inference", _LLAMA, {"context": 256}, "decode"),
    "ViT-S/16": Case("inference", _sized("vit", 384, 12, 6, 1536), {}),
    "ResNet-50": Case("inference", {"model_type": "resnet"}, {}),
    "ConvNeXt-T": Case("inference", {"model_type": "convnext"}, {}),
    "GPT-2 5M training": Case("training", _GPT2_SMALL, {"batch": 2, "seq": 192}, "train"),
    "ResNet-18 training": Case("training", _RESNET18, {"batch": 4, "height": 112, "width": 112}, "train"),
    "MobileNetV2": Case("set aside", {"model_type": "mobilenet_v2"}, {}),
    "Swin-T": Case("set aside", {"model_type": "swin"}, {}),
}


def load(case):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.configuration))
        return forerun.load(f"hf:{folder}", mode=case.mode, dims={"batch": 1, **case.dims})


def subject(workload):
    return workload.model.configuration, workload.model.setting(workload.bindings)


def warm_step(subject, threads):
    import torch

    from forerun.formats.hf.architecture import real_step

    torch.set_num_threads(threads)
    step = real_step(*subject)[1]
    step(), step()
    return step


def weigh(subject, threads):
    """Bytes: of all tensors before a step, and the rise during it."""
    import torch

    step = warm_step(subject, threads)
    gc.collect()
    storages = [each.untyped_storage() for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    del storages
    return held, min(with_growth(step)[1] for _ in range(2))


def true_bytes(workload, threads):
    with Child("weighing", environment=MEMORY_ENVIRONMENT) as child:
        return child.call(weigh, subject(workload), threads)


def score(name, workload, threads, calibration, rounds_ns, weighed):
    """Errors are signed."""
    predicted = forerun.predict(workload, costs=CalibratedCosts(calibration), threads=threads)
    roofline = forerun.predict(workload, costs="roofline", threads=threads)
    true_ns, (low_ns, high_ns) = float(np.median(rounds_ns)), predicted.latency_range_ns or (0, 0)
    (device,), (plain,), (held, rise) = predicted.devices.values(), roofline.devices.values(), weighed
    errors = {
        "calibrated": predicted.latency_ns / true_ns,
        "roofline": roofline.latency_ns / true_ns,
        "peak": device.peak_bytes / (held + rise),
        "live": (device.peak_bytes - held) / rise,
        "uncalibrated peak": plain.peak_bytes / (held + rise),
    }
    return {
        "instance": name,
        "group": CASES[name].group,
        "threads": threads,
        "true_ns": round(true_ns),
        "true_bytes": held + rise,
        "repeatability": apart.repeatability(rounds_ns),
        "in_range": low_ns <= true_ns <= high_ns,
        "guessed": round(predicted.share_by_basis.get("guess", 0), 4),
        "errors": {method: round(ratio - 1, 4) for method, ratio in errors.items()},
    }


def torch_rows(names, threads=1, rounds=11):
    workloads = [load(CASES[name]) for name in names]
    with ExitStack() as stack:
        started = apart.start(stack, "torch", threads, warm_step, list(map(subject, workloads)))
        timings, truth_ns = apart.alternate(*started, rounds)
    calibration = fitted(calibrator_named("torch"), timings)
    return [
        score(name, workload, threads, calibration, rounds_ns, true_bytes(workload, threads))
        for name, workload, rounds_ns in zip(names, workloads, truth_ns.T, strict=True)
    ]


def mean_error(rows, method):
    return mean(abs(row["errors"][method]) for row in rows)


def print_table(rows):
    methods = list(rows[0]["errors"])
    heading = f"{'':20}{'true ms':>9}{'true MiB':>10}{'repeats to':>12}"
    print(heading + "".join(f"{method:>19}" for method in methods))
    for group in GROUPS:
        part = [row for row in rows if row["group"] == group]
        for row in part:
            truth = (
                f"{row['true_ns'] / 1e6:9.1f}{row['true_bytes'] / 2**20:10.0f}{row['repeatability']:12.1%}"
            )
            print(f"{row['instance']:20}{truth}" + "".join(f"{row['errors'][m]:>+19.1%}" for m in methods))
        if part:
            print(
                f"{'mean, ' + group:{len(heading)}}"
                + "".join(f"{mean_error(part, m):19.1%}" for m in methods)
            )
    print(f"the range holds the truth for {sum(row['in_range'] for row in rows)} of {len(rows)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    arguments = parser.parse_args()
    rows = torch_rows(arguments.only, arguments.threads, arguments.rounds)
    if arguments.json:
        print(*map(json.dumps, rows), sep="\n")
    else:
        print_table(rows)
    worst_peak = max(abs(row["errors"]["peak"]) for row in rows)
    return int(mean_error(rows, "calibrated") > MOST_MEAN_ERROR or worst_peak > MOST_MEMORY_ERROR)


if __name__ == "__main__":
    import torch_accuracy  # a child process can import these functions by that name only

    sys.exit(torch_accuracy.main())
