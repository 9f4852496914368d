"""Time a calibration's probes and whole models in turn, each in a process of its own."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from forerun.runtimes.child import Child


def turn_ns(run, least_ns=100_000_000):
    """The time of a run that follows others of the same model. A long run needs none before it."""
    times_ns = []
    while sum(times_ns) < least_ns or (len(times_ns) < 2 and sum(times_ns) < 2 * least_ns):
        start_ns = time.perf_counter_ns()
        run()
        times_ns.append(time.perf_counter_ns() - start_ns)
    return median(times_ns[len(times_ns) // 2 :])


def _call(subject, method):
    return getattr(subject, method)()


def start(stack, calibrator, threads, make, subjects, environment=None):
    """The probes, and for each subject the function that `make(subject, threads)` gives in a child."""
    prober = stack.enter_context(Child("calibrating", environment=calibrator.environment))
    children = [stack.enter_context(Child("running a model", environment=environment)) for _ in subjects]
    with ThreadPoolExecutor(2) as pool:
        probing = pool.submit(prober.hold, calibrator.probing, [threads])
        runs = list(pool.map(lambda child, subject: child.hold(make, subject, threads), children, subjects))
    return probing.result(), runs


def alternate(probing, runs, rounds):
    """The probes' timings, and the models' by [round, model]."""
    truth_ns = []
    for _ in range(rounds):
        probing.call(_call, "one_pass")
        truth_ns.append([run.call(turn_ns) for run in runs])
    return probing.call(_call, "timings"), np.array(truth_ns)


def repeatability(rounds_ns):
    """How far odd and even rounds differ."""
    return round(abs(np.median(rounds_ns[::2]) - np.median(rounds_ns[1::2])) / np.median(rounds_ns), 4)
