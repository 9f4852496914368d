"""forerun beside Grappler on the same GraphDef, in one process: time, memory, and simulating again.

    python benchmarks/grappler.py [--json] [--nodes 1000 10000 100000] [--devices 1 4]

Both start from a parsed message and end at a prediction under Grappler's rules. Grappler's time is that of
`Cluster.MeasureCosts`, which simulates the graph twice. Memory is the rise of the resident set to its peak.
"""

import argparse
import ctypes
import gc
import json
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster as grappler_cluster
from tensorflow.python.grappler import item as grappler_item

import forerun

CORES, MEGAHERTZ, KILOBYTES_PER_SECOND, ARCHITECTURE = 80, 1530, 900_000_000, "7"
FLOAT, INT = (tf.compat.v1.AttrValue(type=dtype.as_datatype_enum) for dtype in (tf.float32, tf.int32))


def device_name(index: int) -> str:
    return f"/job:localhost/replica:0/task:0/device:GPU:{index}"


class Network:
    """Towers of convolutional, dense and attention blocks of random sizes, each block on a random device."""

    def __init__(self, nodes: int, devices: int) -> None:
        self.graph, self.random = tf.compat.v1.GraphDef(), random.Random(0)
        self.graph.versions.producer = tf.version.GRAPH_DEF_VERSION
        self.feeds, self.fetches, self.scope, self.device = [], [], "", device_name(0)
        while len(self.graph.node) < nodes:
            batch, side, width = (self.random.choice(n) for n in ((1, 4, 8, 32), (7, 14, 28), (32, 64, 96)))
            shape = [batch, side, side, width]
            x = self.add("Placeholder", dtype=FLOAT, shape=self.shape(shape))
            self.feeds.append(x)
            for block in range(40):
                self.scope = f"tower_{len(self.feeds)}/block_{block}/"
                self.device = device_name(self.random.randrange(devices))
                x = self.random.choice((self.convolutional, self.dense, self.attention))(x, shape)
                if len(self.graph.node) >= nodes:
                    break
            self.fetches.append(x)

    def add(self, op, *inputs, **attributes):
        node = self.graph.node.add(op=op, input=inputs, device=self.device)
        node.name = f"{self.scope}{op}_{len(self.graph.node)}"
        for key, value in (attributes if "dtype" in attributes else {"T": FLOAT, **attributes}).items():
            node.attr[key].CopyFrom(value)
        return node.name

    @staticmethod
    def shape(dims):
        return tf.compat.v1.AttrValue(shape=tf.TensorShape(dims).as_proto())

    def constant(self, value):
        tensor = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(value))
        return self.add("Const", dtype=FLOAT if isinstance(value, float) else INT, value=tensor)

    def weight(self, *dims):
        name = tf.compat.v1.AttrValue(s=f"variable_{len(self.graph.node)}".encode())
        handle = self.add("VarHandleOp", dtype=FLOAT, shape=self.shape(dims), shared_name=name)
        return self.add("ReadVariableOp", handle, dtype=FLOAT)

    def reshape(self, x, dims):
        return self.add("Reshape", x, self.constant(dims), Tshape=INT)

    def convolutional(self, x, shape):
        value, size, width = tf.compat.v1.AttrValue, self.random.choice((1, 3, 5)), shape[-1]
        window = {"strides": value(list={"i": [1] * 4}), "padding": value(s=b"SAME")}
        y = self.add("Conv2D", x, self.weight(size, size, width, width), **window)
        y = self.add("Relu", self.add("BiasAdd", y, self.weight(width)))
        return self.add("AddV2", x, self.add("MaxPool", y, ksize=value(list={"i": [1, 3, 3, 1]}), **window))

    def dense(self, x, shape):
        width, inner = shape[-1], shape[-1] * self.random.choice((2, 4))
        kept = {"keep_dims": tf.compat.v1.AttrValue(b=True), "Tidx": INT}
        variance = self.add("Mean", self.add("Square", x), self.constant([3]), **kept)
        scale = self.add("Rsqrt", self.add("AddV2", variance, self.constant(self.random.random())))
        y = self.add(
            "MatMul", self.reshape(self.add("Mul", x, scale), [-1, width]), self.weight(width, inner)
        )
        y = self.add("MatMul", self.add("Tanh", y), self.weight(inner, width))
        return self.add("AddV2", x, self.reshape(y, shape))

    def attention(self, x, shape):
        tokens = self.reshape(x, [shape[0], -1, shape[-1]])
        q, k, v = (self.add("BatchMatMulV2", tokens, self.weight(shape[-1], shape[-1])) for _ in range(3))
        scores = self.add("BatchMatMulV2", q, self.add("Transpose", k, self.constant([0, 2, 1]), Tperm=INT))
        weights = self.add("Softmax", self.add("Mul", scores, self.constant(self.random.random())))
        return self.add("AddV2", x, self.reshape(self.add("BatchMatMulV2", weights, v), shape))


def clusters(devices: int):
    properties = {
        "type": "GPU",
        "num_cores": CORES,
        "frequency": MEGAHERTZ,
        "bandwidth": KILOBYTES_PER_SECOND,
    }
    properties["environment"] = {"architecture": ARCHITECTURE}
    names = [device_name(index) for index in range(devices)]
    theirs = [device_properties_pb2.NamedDevice(name=name, properties=properties) for name in names]
    rates = {"frequency": MEGAHERTZ * 1e6, "bandwidth": KILOBYTES_PER_SECOND * 1e3}
    ours = [
        forerun.Device(name, kind="gpu", cores=CORES, architecture=ARCHITECTURE, **rates) for name in names
    ]
    return forerun.Cluster(ours), grappler_cluster.Cluster(devices=theirs)


def status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


def measured(call):
    """The result, the seconds and the bytes. Freed memory is first given back, or it would hide use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = status_bytes("VmRSS"), time.perf_counter()
    result = call()
    return result, time.perf_counter() - started, status_bytes("VmHWM") - before


def compare(nodes: int, devices: int) -> dict:
    network, (ours, theirs) = Network(nodes, devices), clusters(devices)
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=network.graph)
    meta_graph.collection_def["train_op"].node_list.value.extend(network.fetches)
    item = grappler_item.Item(meta_graph, ignore_user_placement=False)
    item.tf_item  # noqa: B018  (converted now, so that Grappler is not charged for it)

    def predict():
        workload = forerun.load(network.graph, fetches=network.fetches, unknown_as_one=True)
        estimator = forerun.AnalyticalCostEstimator(ours, costs="grappler")
        estimator.initialize(workload)
        return workload.graph, estimator, estimator.predict_costs(workload.graph).latency_ns

    (graph, estimator, latency_ns), seconds, memory = measured(predict)
    their_seconds, their_memory, their_ns = _measure_costs(theirs, item)
    again, names, generator = [], [device_name(index) for index in range(devices)], np.random.default_rng(0)
    placement = np.array([names.index(name) if name else 0 for name in graph.device_names], np.int32)
    placement = placement[graph.device_index]
    for _ in range(7):
        placement = placement.copy()
        moved = generator.integers(len(graph), size=len(graph) // 100)
        placement[moved] = generator.integers(devices, size=len(moved))
        started = time.perf_counter()
        estimator.predict_costs(graph.placed(placement, names))
        again.append(time.perf_counter() - started)
    return {
        "instance": f"{len(graph)} nodes on {devices}",
        "distinct_ops": len(graph.ops),
        "latency_ns": latency_ns,
        "agrees": latency_ns // 1000 == round(their_ns / 1000),  # it reports whole microseconds
        "seconds": round(seconds, 4),
        "grappler_seconds": round(their_seconds, 3),
        "times_faster": round(their_seconds / seconds, 1),
        "mebibytes": round(memory / 2**20, 1),
        "grappler_mebibytes": round(their_memory / 2**20, 1),
        "again_seconds": round(statistics.median(again), 5),
        "again_times_faster": round(their_seconds / statistics.median(again)),
    }


def _measure_costs(cluster, item):
    """Through the binding itself, since the Python wrapper goes on to parse a record for every node."""
    (_, run_seconds, _), seconds, memory = measured(
        lambda: grappler_cluster.tf_cluster.TF_MeasureCosts(item.tf_item, cluster.tf_cluster, False)
    )
    return seconds, memory, run_seconds * 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 4])
    options, agreed = parser.parse_args(), True
    compare(100, 2)  # both load their code
    for nodes in options.nodes:
        for devices in options.devices:
            row = compare(nodes, devices)
            agreed &= row["agrees"]
            print(
                json.dumps(row) if options.json else ", ".join(f"{k} {v}" for k, v in row.items()), flush=True
            )
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
