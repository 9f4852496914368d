"""SAGA's HEFT on the instances that makespan.py writes to standard input. It needs no forerun."""

import json
import logging
import sys
import time
from importlib.util import find_spec
from itertools import combinations


def run(instance: dict) -> dict[str, float]:
    from saga import Network, TaskGraph
    from saga.schedulers.heft import HeftScheduler

    speeds, links = instance["speeds"], instance["links"]
    network = Network.create(
        [(str(device), speed) for device, speed in enumerate(speeds)],
        [(str(a), str(b), links[a][b]) for a, b in combinations(range(len(speeds)), 2)],
    )
    graph = TaskGraph.create(instance["costs"].items(), map(tuple, instance["edges"]))
    started = time.perf_counter()
    schedule = HeftScheduler().schedule(network, graph)
    return {"seconds": time.perf_counter() - started, "makespan": schedule.makespan}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    cases = json.load(sys.stdin)
    json.dump(
        {name: run(instance) for name, instance in cases.items()} if find_spec("saga") else {}, sys.stdout
    )
