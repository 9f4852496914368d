"""Fit the GPU model and the catalogue's links to all the measurements, and write the package's data files.

    python benchmarks/fit_gpu.py DATA_DIR

DATA_DIR holds neusight/ and vidur/, as for benchmarks/gpu.py.
"""

import json
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import numpy as np
from gpu_data import fitting, measurements

import forerun
from forerun import units
from forerun.costs.gpu.formulas import Product
from forerun.costs.gpu.kernels import NARROW

PACKAGE = Path(forerun.__file__).parent
CREDIT = (
    "Fitted by benchmarks/fit_gpu.py to measurements by NeuSight (github.com/sitar-lab/NeuSight, MIT) "
    "and Vidur (github.com/microsoft/vidur, MIT)."
)


def spread(ratios_by_device):
    """The logarithm of the factor that holds nine in ten."""
    return round(float(np.mean([np.quantile(np.abs(np.log(ratios)), 0.9) for ratios in ratios_by_device])), 3)


def fit_class(samples):
    fits = {sample.device: fitting.fit(sample) for sample in samples}
    own, borrowed = [], []
    for sample in samples:
        # NeuSight's and Vidur's ways of timing differ too much for one to be scored by the other.
        alike = {other.device: fits[other.device] for other in samples if other.dtype == sample.dtype}
        tested = sample.where(sample.rows.part != "train") if (sample.rows.part != "train").any() else sample
        borrowed.append(fitting.ratios(tested, fitting.without(alike, sample.device)))
        own.append(fitting.ratios(tested, fits))
    return {"spread": {"fitted": spread(own), "borrowed": spread(borrowed)}, "fits": fits}


def main(folder):
    classes = defaultdict(list)
    for sample in (*measurements.neusight(folder), *measurements.vidur(folder)):
        classes[sample.kernel_class].append(sample)
    kernels = {name: fit_class(samples) for name, samples in classes.items()}

    for sample in classes[NARROW]:
        forest = fitting.fit_forest(sample, kernels[NARROW]["fits"][sample.device])
        text = json.dumps({key: rows.tolist() for key, rows in forest.items()}, separators=(",", ":"))
        (PACKAGE / f"costs/gpu/forests/{sample.device}.json").write_text(text + "\n")

    # NeuSight times lone calls from the host, and Vidur the kernels themselves. In a model, calls are queued
    # ahead of the device, so Vidur's fixed times are those that count.
    def kernel_fixed_ns(name):
        timed = [sample.device for sample in classes[name] if sample.dtype == "float16"]
        return round(np.mean([kernels[name]["fits"][device]["fixed_ns"] for device in timed]))

    for name, samples in classes.items():
        like = (
            NARROW
            if isinstance(samples[0].kernel, Product)
            else "normalization"
            if name == "softmax"
            else name
        )
        for sample in samples:
            if sample.dtype == "float32":
                kernels[name]["fits"][sample.device]["fixed_ns"] = kernel_fixed_ns(like)

    listed = tomllib.loads((PACKAGE / "hardware/catalogue.toml").read_text())["devices"]
    links = {}
    for device, size, measured_ns in measurements.sends(folder):
        latency_ns, rate = fitting.fit_link(size, measured_ns)
        peak = units.parse_bandwidth(listed[device]["link"]["bandwidth"])
        links[device] = {"share": round(rate * 1e9 / peak, 3), "latency_ns": round(latency_ns)}
    document = {"credit": CREDIT, "links": links, "kernels": kernels}
    (PACKAGE / "hardware/fits.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
