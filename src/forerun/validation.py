"""What forerun's files have in common: a version, forgiving keys, and errors that name the field."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from forerun.errors import InputError, suggest
from forerun.files import about, read_text

_Record = TypeVar("_Record", bound=BaseModel)
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


def fold_keys(table: Any) -> Any:
    """Keys without regard to letter case or surrounding spaces."""
    if not isinstance(table, dict):
        return table
    folded: dict[str, Any] = {}
    for key, value in table.items():
        plain = key.strip().lower()
        if plain in folded:
            raise InputError(f'"{plain}" is given twice')
        folded[plain] = value
    return folded


def check_version(version: object, newest: int) -> None:
    if str(version).strip().removesuffix(".0") not in map(str, range(1, newest + 1)):
        raise InputError(f"version {version} is not known; this forerun reads up to version {newest}")


def explain(error: ValidationError, document: Any, known_keys: Collection[str]) -> InputError:
    """The first fault, with list entries called by their names."""
    faults = error.errors()
    # A misspelt key is also a missing one, and the spelling is the cause.
    fault = next((fault for fault in faults if fault["type"] in _UNKNOWN_KEY), faults[0])
    place: list[str] = []
    for part in fault["loc"]:
        if isinstance(part, int) and isinstance(document, list) and place:
            document = document[part]
            name = fold_keys(document).get("name") if isinstance(document, Mapping) else None
            place[-1] = place[-1].removesuffix("s") + (f' "{name}"' if name else f" {part + 1}")
        elif isinstance(document, Mapping):
            place.append(str(part))
            document = fold_keys(document).get(part)
    if fault["type"] in _UNKNOWN_KEY:
        key = place.pop()
        cause = f'unknown key "{key}"{suggest(key, known_keys)}'
    elif fault["type"] == "missing":
        cause = f'"{place.pop()}" is missing'
    elif fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    else:
        expected = (
            "should be a table of keys" if fault["type"] in ("model_type", "dict_type") else fault["msg"]
        )
        cause = f"{expected.removeprefix('Input ')}, not {str(fault['input'])[:40]!r}"
    return InputError(": ".join([*place, cause]))


def validated(record: type[_Record], document: Any, known_keys: Collection[str] = ()) -> _Record:
    try:
        return record.model_validate(document)
    except ValidationError as error:
        raise explain(error, document, known_keys) from None


def read_stored(
    path: Path, record: type[_Record], *, what: str, writer: str, most_bytes: int, keys: Collection[str] = ()
) -> _Record:
    """A JSON file that forerun wrote. The defaults of the record's `format` and `version` are its header."""
    header = record.model_fields
    with about(path):
        text = read_text(path, most_bytes)
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            raise InputError(f"it is not {what}, or is truncated: it is not valid JSON") from None
        if not isinstance(document, dict) or document.get("format") != header["format"].default:
            raise InputError(f"it is not {what}; `{writer}` writes one")
        check_version(document.get("version"), header["version"].default)
        return validated(record, document, keys)
