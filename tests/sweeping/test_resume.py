import os
import subprocess
import sys

import pytest

import forerun
from forerun.files import home
from tests.measuring.models import saved
from tests.sweeping.models import CLUSTER, assert_rows_equal_predict, stack

DIMS = {"batch": [1, 2, 3, 4], "seq": 8}
KILLED = """
import os, sys, forerun
def die(done, total):
    if done == 4:
        os.kill(os.getpid(), 9)
dims = {"batch": [1, 2, 3, 4], "seq": 8}
forerun.sweep(sys.argv[1], ["local", sys.argv[2]], dims=dims, on_progress=die)
"""


@pytest.fixture(autouse=True)
def _no_journals():
    for path in home().glob("sweeps/*"):
        path.unlink()


def interrupt(*arguments, **options):
    def stop(done, total):
        if done >= 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        forerun.sweep(*arguments, **{"dims": DIMS, **options}, on_progress=stop)


def resumed(*arguments, **options):
    """How many points were done at the start, and the sweep."""
    progress = []
    sweep = forerun.sweep(
        *arguments, **{"dims": DIMS, **options}, on_progress=lambda n, _: progress.append(n)
    )
    return progress[0], sweep


def test_resumes_once_after_ctrl_c(net):
    interrupt(net, "t4")
    done, sweep = resumed(net, "t4")
    assert done == 2
    assert_rows_equal_predict(sweep, net)
    assert resumed(net, "t4")[0] == 0


def test_resumes_in_another_process_after_a_kill_and_a_torn_line(net, write, calibration):
    calibration().save(net.with_name("c.json"))
    server = write("server.toml", '[[device]]\nname = "s"\nlike = "local"\ncalibration = "c.json"')
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    assert subprocess.run(
        [sys.executable, "-c", KILLED, net, server], env=environment, timeout=300
    ).returncode
    (journal,) = home().glob("sweeps/*")
    journal.write_bytes(journal.read_bytes()[:-9])
    done, sweep = resumed(net, ["local", server])
    assert done == 2
    assert_rows_equal_predict(sweep, net)


def test_a_changed_model_starts_again_even_with_the_same_size_and_date(net):
    interrupt(net, "t4")
    before = net.stat()
    net.write_bytes(net.read_bytes().replace(b"Tanh", b"Relu"))
    os.utime(net, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resumed(net, "t4")[0] == 0


def test_a_changed_cluster_starts_again(net, write):
    interrupt(net, write("c.toml", CLUSTER))
    assert resumed(net, write("c.toml", CLUSTER.replace("100 GB", "200 GB")))[0] == 0
    assert resumed(net, write("c.toml", CLUSTER))[0] == 2


def test_a_changed_calibration_starts_again(net, calibration):
    calibration(0.5).save(path := net.with_name("c.json"))
    interrupt(net, costs=path)
    calibration(0.6).save(path)
    assert resumed(net, costs=path)[0] == 0
    calibration(0.5).save(path)
    assert resumed(net, costs=path)[0] == 2


@pytest.mark.parametrize(
    "change",
    [
        {"tf32": True},
        {"policy": "lifo"},
        {"costs": "grappler"},
        {"fetches": ["t0"]},
        {"dims": DIMS | {"seq": 9}},
        {"dims": DIMS | {"batch": [1, 5, 3, 4]}},
    ],
)
def test_changed_options_start_again(net, change):
    interrupt(net, "a40")
    assert resumed(net, "a40", **change)[0] == 0


def test_what_bytes_cannot_identify_is_never_resumed(net):
    class Mine(forerun.CostModel):
        def price(self, op, device):
            return forerun.Costs(1)

    for options in ({"costs": Mine()}, {"static_shapes": False}):
        interrupt(net, "t4", **options)
        assert not list(home().glob("sweeps/*"))


def test_an_unwritable_home_only_warns(tmp_path, monkeypatch, write, caplog):
    monkeypatch.setenv("FORERUN_HOME", str(write("a file", "")))
    assert len(forerun.sweep(saved(stack(), tmp_path), "t4", dims=DIMS).rows) == 4
    assert caplog.text.count("cannot be resumed") == 1
