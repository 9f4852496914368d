import json
import os
import signal
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from forerun.cli.main import run
from forerun.hardware import resources

# No deadline, since the first example may have to compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    os.environ["FORERUN_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session", autouse=True)
def _the_machine_counts_as_idle():
    """Tests run side by side, and would be told so."""
    resources.LEAST_CPU_SHARE = 0


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A run started in the background inherits an ignored SIGINT, and some tests press Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def _kernels_are_compiled_for_their_own_tests(request):
    """Their graphs are so small that they would otherwise be interpreted."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name in ("simulator", "search", "grappler", "serving"):
            patch.setenv("FORERUN_KERNELS", os.environ.get("FORERUN_KERNELS", "compiled"))
        yield


@pytest.fixture
def no_traces_ahead(monkeypatch):
    """For a test of one size. Tracing for all other sizes too takes three times as long."""
    monkeypatch.setattr("forerun.formats.hf.library._MOST_TRACES_AHEAD", 0)


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def words(self):
        """The output as one line, since where it wraps depends on the length of temporary paths."""
        return " ".join(self.out.split())

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The message of a refusal, which must be one line with exit status 2."""
        lines = [line for line in self.err.splitlines() if not line.startswith(("forerun:", "warning:"))]
        assert (self.status, self.out, len(lines)) == (2, "", 1), self
        assert lines[0].startswith("error: ")
        return lines[0]


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: cli("predict", path, "--json").json"""

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Finished(status, *capsys.readouterr())

    return call


@pytest.fixture
def write(tmp_path):
    """Write a file of text or bytes, and return its path."""

    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
