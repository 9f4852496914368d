"""`forerun devices`."""

from typing import Annotated

from forerun.cli import options
from forerun.cli.output import print_json, say
from forerun.cli.parameters import Argument


def devices(
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME]",
            help="A device name, local, or a cluster file. Without one, the whole catalogue is listed.",
        ),
    ] = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """List the devices that --on accepts, or describe one.

    With a NAME, it shows that device's peak rates and memory, and where those figures come from.
    """
    from forerun.hardware import catalogue
    from forerun.hardware.cluster import Cluster
    from forerun.hardware.targets import load_cluster
    from forerun.report.devices import device_data, device_details, device_list, link_list
    from forerun.report.terminal import show

    listed = [entry.device for entry in catalogue.entries().values()]
    cluster = Cluster(listed) if name is None else load_cluster(name, threads=threads)
    chosen = cluster.devices
    for doubt in dict.fromkeys(device.doubt for device in chosen if device.doubt):
        say("warning", doubt)
    if as_json:
        by_name = {device.name: device_data(device) for device in chosen}
        print_json({"schema": 1, "devices": by_name, "links": [vars(link) for link in cluster.links]})
    elif name is None:
        show(
            device_list(chosen), "`forerun devices NAME` shows one with its sources; `local` is this machine."
        )
    else:
        show(*map(device_details, chosen), *([link_list(cluster.links)] if cluster.links else []))
