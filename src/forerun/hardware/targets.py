"""From what `--on` says to a cluster: `local`, a catalogue entry, several of one, or a file."""

import re
from dataclasses import replace
from os import PathLike
from os.path import isfile
from pathlib import Path

from forerun.checks import checked
from forerun.errors import InputError
from forerun.files import user_path
from forerun.hardware import catalogue
from forerun.hardware.cluster import MAX_DEVICES, Cluster, Device, Link
from forerun.hardware.network import Fleet, LargeCluster, usual_links, usual_tiers

# Parts of one machine share memory, so a tensor is handed over without a copy. Waking the thread that
# takes it is assumed to cost 20 us.
_HANDOVER = Link(bandwidth=1e15, latency_ns=20_000, contention=False)
_SEVERAL = re.compile(r"\s*(\d{1,9})\s*[x×*][\s-]*(.+)", re.IGNORECASE)


def named_device(name: str, threads: int | None = None, count: int = 1) -> Device:
    """`count` says how many there will be, since copies of `local` share its cores and memory."""
    if name.strip().lower() == "local":
        from forerun.hardware.local import local_device

        return local_device(threads, max(count, 1))
    return catalogue.entry(name).device


def with_catalogue_links(cluster: Cluster) -> Cluster:
    """Join devices of one catalogue entry by that entry's link, where they have no other."""
    names, links = cluster.names, list(cluster.links)
    own_links = _own_links()
    for first, second in cluster.unlinked():
        like = cluster.devices[first].like
        if like == cluster.devices[second].like and like in own_links:
            links.append(replace(own_links[like], between=(names[first], names[second])))
    return Cluster(cluster.devices, links) if links[len(cluster.links) :] else cluster


def load_fleet(on: "Target") -> Fleet:
    """For a count of a catalogue's device, without building a link for each pair."""
    several = _SEVERAL.fullmatch(on) if isinstance(on, str) and not on.lower().endswith(".toml") else None
    cluster = load_cluster(several[2] if several and several[2].strip().lower() != "local" else on)
    fleet = Fleet.of(cluster)
    if fleet.size > 1 or fleet.device.like not in catalogue.entries():
        return fleet
    count = int(several[1]) if several else 1
    if not 0 < count <= MAX_DEVICES:
        raise InputError(f'the count of "{fleet.device.name}" must be from 1 to {MAX_DEVICES}, not {count}')
    return Fleet(fleet.device, count, usual_tiers(fleet.device))


def stated_network(cluster: Cluster) -> dict[str, object]:
    """Without the links that `usual_links` or `with_catalogue_links` would add again."""
    if isinstance(cluster, LargeCluster):
        return {"links": [], "size": cluster.size, "tiers": cluster.tiers}
    if cluster.links and list(cluster.links) == usual_links(cluster.devices):
        return {"links": [], "usual_network": True}
    own_links = _own_links()
    own = {device.name: own_links.get(device.like or "") for device in cluster.devices}

    def is_own(link: Link) -> bool:
        first, second = map(own.get, link.between)
        return first is not None and first is second and replace(link, between=first.between) == first

    return {"links": [link for link in cluster.links if not is_own(link)]}


def _own_links() -> dict[str, Link]:
    return {name: entry.link for name, entry in catalogue.entries().items()} | {"local": _HANDOVER}


Target = str | PathLike[str] | Cluster | Device


@checked
def load_cluster(on: Target = "local", *, threads: int | None = None) -> Cluster:
    """Build the cluster that `on` names: "local", a catalogue name, several such as "4xl4", or a cluster
    file.
    """
    if isinstance(cluster := load_any_cluster(on, threads), LargeCluster) and cluster is not on:
        raise cluster.refusal
    return cluster


def load_any_cluster(on: Target, threads: int | None = None) -> Cluster:
    """Also one that is too large for anything but a parallel layout."""
    if isinstance(on, Cluster | Device):
        return on if isinstance(on, Cluster) else Cluster([on])
    is_file = bool(Path(on).suffix) and isfile(user_path(on))  # noqa: PTH113 (Path raises on a long name)
    if not isinstance(on, str) or on.lower().endswith(".toml") or is_file:
        from forerun.hardware.cluster_file import read_cluster

        return read_cluster(user_path(on), threads)
    if several := _SEVERAL.fullmatch(on):
        count = int(several[1])
        device = named_device(several[2], threads, count)
        if count > MAX_DEVICES and device.like in catalogue.entries():
            return LargeCluster([device], size=count, tiers=usual_tiers(device))
        devices = device.copies(count)
        return with_catalogue_links(Cluster(devices, usual_links(devices)))
    return Cluster([named_device(on, threads)])
