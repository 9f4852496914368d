"""From what `--on` says to a cluster."""

from os import PathLike
from pathlib import Path

from forerun.errors import InputError
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.named import named_cluster

Target = str | PathLike[str] | Cluster | Device


def load_cluster(on: Target = "local", *, threads: int | None = None) -> Cluster:
    """`on` is "local", a catalogue name, a count of them such as "4xl4", or the path of a cluster file."""
    if isinstance(on, Cluster | Device):
        return on if isinstance(on, Cluster) else Cluster([on])
    if not isinstance(on, str | PathLike):
        raise InputError(f"a target is a name, a path, a Device or a Cluster, not a {type(on).__name__}")
    if (
        isinstance(on, str)
        and not on.lower().endswith(".toml")
        and not (Path(on).suffix and Path(on).is_file())
    ):
        return named_cluster(on, threads)
    from forerun.hardware.cluster_file import read_cluster

    return read_cluster(Path(on).expanduser(), threads)
