"""What all traces share of the Trace Event format."""

from typing import Any

Event = dict[str, Any]

# Above every process number, since a thread with its process's number is taken for the main one.
FIRST_LANE = 100_000


def naming(what: str, name: str, **ids: int) -> Event:
    return {"ph": "M", "name": f"{what}_name", **ids, "args": {"name": name}}
