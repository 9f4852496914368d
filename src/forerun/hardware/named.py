"""Clusters by name: `local`, a catalogue entry, or several of one."""

import re
from dataclasses import replace

from forerun.hardware import catalogue
from forerun.hardware.cluster import Cluster, Device


def named_device(name: str, threads: int | None = None) -> Device:
    if name.strip().lower() == "local":
        from forerun.hardware.local import local_device

        return local_device(threads)
    return catalogue.entry(name).device


def named_cluster(target: str, threads: int | None = None) -> Cluster:
    if several := re.fullmatch(r"\s*(\d{1,9})\s*[x×*][\s-]*(.+)", target, re.IGNORECASE):
        return with_catalogue_links(Cluster(named_device(several[2], threads).copies(int(several[1]))))
    return Cluster([named_device(target, threads)])


def with_catalogue_links(cluster: Cluster) -> Cluster:
    """Join devices of one catalogue entry by that entry's link, where they have no other."""
    names, links = cluster.names, list(cluster.links)
    for first, second in cluster.unlinked():
        like = cluster.devices[first].like
        if like == cluster.devices[second].like and (entry := catalogue.entries().get(like or "")):
            links.append(replace(entry.link, between=(names[first], names[second])))
    return Cluster(cluster.devices, links)
