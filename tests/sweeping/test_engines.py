"""Local processes, executors and Dask all give the rows of one process."""

import json
import logging
import pickle
import pickletools
import socket
import subprocess
import sys
import zlib
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import psutil
import pytest

import forerun
from forerun.costs.calibrated.stored import default_path
from forerun.costs.roofline import Roofline
from forerun.sweeps import job, workers
from tests.measuring.models import saved
from tests.samples import task, task_text
from tests.sweeping.models import CLUSTER, assert_rows_equal_predict, stack

DIMS = {"batch": [1, 2, 3], "seq": [4, 8]}


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """Two worker processes on the loopback address, with a FORERUN_HOME of their own."""
    distributed = pytest.importorskip("distributed")
    home = tmp_path_factory.mktemp("workers")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
        env={"FORERUN_HOME": str(home)},
    ) as cluster:
        cluster.home = home
        yield cluster


@pytest.fixture
def nothing_here(monkeypatch):
    """From its call on, this process can evaluate no point."""
    return lambda: monkeypatch.setattr(job.SweepJob, "evaluate", None)


def test_dask_workers_need_none_of_the_files(dask, net, write, calibration, nothing_here):
    own = default_path("onnxruntime")
    own.parent.mkdir(exist_ok=True)
    calibration(0.5).save(own)
    calibration(2.0).save(other := net.with_name("other.json"))
    server = write("server.toml", '[[device]]\nname = "s"\nlike = "local"\ncalibration = "other.json"')
    targets = ["local", "t4", server, write("npu.toml", CLUSTER)]

    def remove_files(done, total):
        for path in (net, own, other, *targets[2:]):
            path.unlink(missing_ok=True)

    try:
        local = forerun.sweep(net, targets, dims=DIMS)
        assert_rows_equal_predict(local, net)
        nothing_here()
        remote = forerun.sweep(
            net, targets, dims=DIMS, scheduler=dask.scheduler_address, on_progress=remove_files
        )
    finally:
        own.unlink(missing_ok=True)
    assert remote.rows == local.rows
    assert [row["cost_model"] == "calibrated" for row in remote.rows[::6]] == [True, False, True, False]
    assert remote.rows[12]["latency_ns"] > 3 * remote.rows[0]["latency_ns"]
    assert {path.name for path in dask.home.iterdir()} <= {"kernels"}


@pytest.mark.parametrize("kind", ["tensorflow", "tasks", "torch"])
def test_other_formats_travel_too(dask, kind, write, tmp_path, nothing_here):
    dims = {"batch": [2, 3]}
    if kind == "tensorflow":
        shape = "shape { dim { size: -1 } dim { size: 64 } }"
        path = write(
            "graph.pbtxt",
            'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } '
            f'attr {{ key: "shape" value {{ {shape} }} }} }}\n'
            'node { name: "y" op: "twice" input: "x" }\n'
            'library { function { signature { name: "twice" input_arg { name: "a" type: DT_FLOAT } '
            'output_arg { name: "b" type: DT_FLOAT } } node_def { name: "t" op: "Tanh" input: "a" '
            'attr { key: "T" value { type: DT_FLOAT } } } ret { key: "b" value: "t:y:0" } } }',
        )
    elif kind == "tasks":
        path, dims = write("tasks.json", task_text(task("a"), task("b", 5, "a"))), {}
    else:
        torch = pytest.importorskip("torch")
        sizes = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(torch.nn.Linear(8, 8), (torch.ones(4, 8),), dynamic_shapes=sizes)
        torch.export.save(program, path := tmp_path / "linear.pt2")
    local = forerun.sweep(path, ["t4", "l4"], dims=dims)
    assert_rows_equal_predict(local, path)
    nothing_here()
    away = {"scheduler": dask.scheduler_address, "on_progress": lambda *_: path.unlink(missing_ok=True)}
    assert forerun.sweep(path, ["t4", "l4"], dims=dims, **away).rows == local.rows


def test_a_dask_client_serves_as_an_executor(dask, net, nothing_here):
    local = forerun.sweep(net, "t4", dims=DIMS)
    nothing_here()
    with dask.get_client() as client:
        assert forerun.sweep(net, "t4", dims=DIMS, executor=client).rows == local.rows


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_a_lost_scheduler_is_one_line(cli, net, monkeypatch, caplog, is_cancelled):
    """Dask cancels most futures then, but leaves those whose result was on its way."""

    class Losing(Executor):
        status = "running"

        def nthreads(self):
            return {"worker": 1}

        def get_executor(self, pure):
            return self

        def submit(self, *_):
            self.status, future = "connecting", Future()
            logging.getLogger("distributed.batched").error("closed", exc_info=OSError())
            if is_cancelled:
                future.cancel()
                future.set_running_or_notify_cancel()
            return future

    monkeypatch.setattr(pytest.importorskip("distributed"), "Client", lambda *_, **__: Losing())
    finished = cli("sweep", net, "--on", "t4", "--dim", "seq=1", "--scheduler", "127.0.0.1:1")
    assert "the Dask scheduler was lost" in finished.error
    assert not [record for record in caplog.records if record.exc_info]


def test_workers_with_other_op_rules_are_refused(dask, net, monkeypatch):
    monkeypatch.setattr(forerun, "__version__", "0.0.1")
    with pytest.raises(forerun.InputError, match="the same version of forerun"):
        forerun.sweep(net, "t4", dims=DIMS, scheduler=dask.scheduler_address)


def test_a_dask_worker_may_be_killed_midway(dask, tmp_path, nothing_here):
    net, dims = saved(stack((8,) * 30), tmp_path), {"batch": range(1, 81), "seq": 4}
    local = forerun.sweep(net, ["t4", "l4"], dims=dims, workers=1)
    nothing_here()
    lost = []

    def kill_one(done, total):
        if done and not lost:
            victim = max(dask.scheduler.workers.values(), key=lambda worker: len(worker.processing))
            lost.append(len(victim.processing))
            psutil.Process(victim.pid).kill()

    remote = forerun.sweep(
        net, ["t4", "l4"], dims=dims, scheduler=dask.scheduler_address, on_progress=kill_one
    )
    assert lost[0] > 0
    assert remote.rows == local.rows


def test_an_unreachable_scheduler_is_one_line(cli, net, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("forerun.sweeps.workers._CONNECT_S", 0.3)
    with socket.socket() as taken:  # bound, so that nothing else has the port, and not listening
        taken.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{taken.getsockname()[1]}", "nonsense://127.0.0.1:1"):
            assert "cannot reach a Dask scheduler" in cli("sweep", net, "--scheduler", address).error


def test_a_missing_extra_is_one_line(cli, net, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install 'forerun[dask]'" in cli("sweep", net, "--scheduler", "127.0.0.1:1").error


def test_any_executor_serves_and_gets_no_weights():
    heavy, sent = stack((1024, 1024)), []

    class Watched(ThreadPoolExecutor):
        def submit(self, function, task):
            # Nothing of forerun's is in sight, so a scheduler passes it on without having forerun.
            assert (function, type(task)) == (pickle.loads, bytes)
            packed = max((part for _, part, _ in pickletools.genops(task) if type(part) is bytes), key=len)
            sent.append(len(zlib.decompress(packed)))
            return super().submit(function, task)

    with Watched(3) as executor:
        assert_rows_equal_predict(forerun.sweep(heavy, ["t4", "l4"], dims=DIMS, executor=executor), heavy)
    assert len(sent) == 6 and max(sent) < heavy.ByteSize() / 100


class Failing(Executor):
    def __init__(self, error):
        self.errors = [None, error]

    def submit(self, function, *arguments):
        future, error = Future(), self.errors.pop(0) if self.errors else None
        future.set_exception(error) if error else future.set_result(function(*arguments))
        return future


def test_a_point_that_kills_every_worker_is_a_row(net):
    killed = pytest.importorskip("distributed").KilledWorker("task", None, 3)
    rows = forerun.sweep(net, "t4", dims=DIMS, executor=Failing(killed)).rows
    assert [index for index, row in enumerate(rows) if row["error"]] == [1]


def test_a_broken_executor_loses_no_finished_row(net):
    with pytest.raises(forerun.InputError, match="a worker failed or was lost: OSError: gone"):
        forerun.sweep(net, "t4", dims=DIMS, executor=Failing(OSError("gone")))
    progress = []
    forerun.sweep(net, "t4", dims=DIMS, on_progress=lambda done, total: progress.append(done))
    assert progress == [5, 6]


def test_the_callers_own_costs_stay_in_its_process(net):
    class Flat(Roofline):
        def price(self, op, device):
            return forerun.Costs(7 if op.inputs else 0)

    rows = forerun.sweep(net, "t4", dims=DIMS, costs=Flat(), executor=Executor()).rows
    assert {row["latency_ns"] for row in rows} == {4 * 7}


def test_a_small_sweep_starts_no_process(net, monkeypatch):
    monkeypatch.setattr(workers, "Child", None)
    assert len(forerun.sweep(net, ["t4", "l4"], dims=DIMS, workers=8).rows) == 12


# It waits for the other process to have done some points, and then kills it.
SCRIPT = """
import json, sys, time, psutil, forerun
from queue import SimpleQueue
from forerun.sweeps import job, workers

workers._SECONDS_PER_PROCESS = 1e-9
evaluate, here, queue = job.SweepJob.evaluate, [], SimpleQueue()
workers.SimpleQueue = {dict[int, job.Result]: lambda: queue}

def evaluate_and_kill(self, chunk):
    here.append(chunk)
    if len(here) == 3:
        while queue.qsize() < 3:
            time.sleep(0.001)
        psutil.Process().children()[0].kill()
    return evaluate(self, chunk)

job.SweepJob.evaluate = evaluate_and_kill
sweep = forerun.sweep(sys.argv[1], "t4", dims={"batch": range(1, 61), "seq": 2}, workers=2)
print(json.dumps([len(here), sweep.rows]))
"""


def test_a_script_needs_no_main_guard_and_survives_its_processes(net, write):
    finished = subprocess.run(
        [sys.executable, write("script.py", SCRIPT), net], capture_output=True, timeout=120
    )
    assert finished.returncode == 0, finished.stderr.decode()
    here, rows = json.loads(finished.stdout)
    assert 2 <= here <= 57
    assert rows == forerun.sweep(net, "t4", dims={"batch": range(1, 61), "seq": 2}, workers=1).rows
