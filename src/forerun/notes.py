"""Notes on a result. A summary shows a plain one always, and a standing one only with --details."""

from collections.abc import Iterable


class StandingNote(str):
    """It describes the method, and casts no more doubt on this answer than on any other of its kind."""

    __slots__ = ()


def shown_notes(notes: Iterable[str], details: bool) -> list[str]:
    return [note for note in dict.fromkeys(notes) if details or not isinstance(note, StandingNote)]
