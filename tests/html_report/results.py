"""A small model whose every figure can be worked out by hand."""

from dataclasses import replace

import forerun
from forerun import Cluster, Device, Link
from tests.samples import node, onnx_model


def device(name="chip", **changes):
    """A FLOP takes 1 ns, and so do 2 bytes."""
    return replace(Device(name, "npu", {"float32": 1e9}, 2e9, memory=200_000, launch_ns=100), **changes)


def two_devices(bandwidth=1e9, latency_ns=500, **changes):
    links = [Link(bandwidth=bandwidth, latency_ns=latency_ns)]
    return Cluster([device("left", **changes), device("right", **changes)], links)


def scoped_model(split=True):
    """Two branches that meet; if `split`, the shorter runs on "right"."""
    model = onnx_model(
        [
            node("MatMul", "x w1", "net/a/dense"),
            node("Relu", "net/a/dense", "net/a/relu"),
            node("MatMul", "net/a/relu w2", "net/b/dense"),
            node("Tanh", "net/a/relu", "net/side/tanh"),
            node("Sigmoid", "net/side/tanh", "net/side/sigmoid"),
            node("Add", "net/b/dense net/side/sigmoid", "net/b/add"),
        ],
        inputs={"x": [32, 16]},
        outputs=["net/b/add"],
        weights={"w1": [16, 32], "w2": [32, 32]},
    )
    workload = forerun.load(model)
    side = {"net/side/tanh": "right", "net/side/sigmoid": "right"}
    placement = {name: side.get(name, "left") for name in workload.graph.names}
    return workload.with_graph(workload.graph.with_devices(placement)) if split else workload
