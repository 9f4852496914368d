"""How well the GPU model predicts measurements that it was not fitted to, beside the roofline.

    python benchmarks/gpu.py DATA_DIR [--json]

DATA_DIR holds neusight/ and vidur/. A figure is the mean of |predicted - measured| / measured, in percent,
and every fit is made afresh here without the rows that it is scored on.
"""

import sys
from itertools import groupby
from pathlib import Path

import numpy as np
from gpu_data import fitting, measurements
from rows import benchmark_parser, print_rows

from forerun.costs.gpu.formulas import Product

VIDUR_TARGETS = {"GPU left out": 8, "model left out": 6}
# Means over the five GPUs of a simpler fitted model (seven parameters for products, two for the rest).
NEUSIGHT_TARGETS = {
    "product": 26.2,
    "batched product": 25.1,
    "elementwise": 12.5,
    "softmax": 21.9,
    "normalization": 18.8,
}


def error(ratios):
    return 100 * float(np.abs(np.asarray(ratios) - 1).mean())


def roofline_ratios(sample):
    kernel, chip = sample.kernel, fitting.chip(sample)
    flops = 2 * kernel.batch * kernel.m * kernel.n * kernel.k if isinstance(kernel, Product) else 0
    return np.maximum(flops / chip.flops_per_ns, kernel.bytes / chip.bytes_per_ns) / sample.rows.ns.to_numpy()


def row(instance, scored, errors, target=None):
    """`errors` is by GPU. The target holds for their plain mean, which gives no GPU more say than another."""
    mean = float(np.mean(list(errors.values())))
    return {
        "instance": instance,
        "error": round(mean, 1),
        "over_all_rows": round(
            np.average(list(errors.values()), weights=[len(s.rows) for s in scored]).item(), 1
        ),
        "roofline": round(float(np.mean([error(roofline_ratios(sample)) for sample in scored])), 1),
        "by_gpu": {gpu: round(value, 1) for gpu, value in errors.items()},
        "target": target,
        "met": target is None or mean <= target,
    }


def gpu_left_out(samples, scored):
    fits = {sample.device: fitting.fit(sample) for sample in samples}
    return {
        sample.device: error(fitting.ratios(sample, fitting.without(fits, sample.device)))
        for sample in scored
    }


def part_left_out(sample, parts):
    return error(fitting.left_out_ratios(sample, parts))


def vidur(folder):
    samples = [sample for sample in measurements.vidur(folder) if sample.kernel_class == "narrow product"]
    by_model = {sample.device: part_left_out(sample, sample.rows.part.unique()) for sample in samples}
    for (name, target), errors in zip(
        VIDUR_TARGETS.items(), (gpu_left_out(samples, samples), by_model), strict=True
    ):
        yield row(f"vidur products, {name}", samples, errors, target)


def neusight(folder):
    for kernel_class, group in groupby(measurements.neusight(folder), lambda sample: sample.kernel_class):
        samples = list(group)
        tested = [sample.where(sample.rows.part == "test") for sample in samples]
        scored = tested if len(tested[0].rows) else samples  # convolutions have no test set
        target = NEUSIGHT_TARGETS.get(kernel_class)
        yield row(f"neusight {kernel_class}, GPU left out", scored, gpu_left_out(samples, scored), target)
        if scored is tested:
            errors = {sample.device: part_left_out(sample, ["test"]) for sample in samples}
            yield row(f"neusight {kernel_class}, test shapes left out", scored, errors)


def links(folder):
    for device, size, measured_ns in measurements.sends(folder):
        latency_ns, rate = fitting.fit_link(size[::2], measured_ns[::2])
        ratios = (latency_ns + size[1::2] / rate) / measured_ns[1::2]
        yield {
            "instance": f"vidur sends on {device}, every other row left out",
            "error": round(error(ratios), 1),
        }


def main():
    parser = benchmark_parser(__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    return print_rows(
        (row for part in (vidur, neusight, links) for row in part(arguments.data)), arguments.json
    )


if __name__ == "__main__":
    sys.exit(main())
