"""The one JSON document in a `.pt2` archive that describes its program. Nothing else is unpacked."""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from forerun.errors import InputError, some_of
from forerun.formats.messages import HOW_TO_EXPORT

MOST_BYTES = 512 << 20
# torch stores its members as they are. JSON that is packed again shrinks to about a fiftieth.
_MOST_SHRINKAGE = 200
_SMALL_BYTES = 16 << 20
_PROGRAM = re.compile(r"(?:[^/]+/)?models/([^/]+)\.json")
_OLD_PROGRAM = "serialized_exported_program.json"


def program_document(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.getinfo(_program_name(archive.namelist()))
            if member.file_size > min(MOST_BYTES, max(_SMALL_BYTES, _MOST_SHRINKAGE * member.compress_size)):
                raise InputError(
                    f"its program unpacks to {member.file_size >> 20:,} MiB; the limit is "
                    f"{MOST_BYTES >> 20} MiB, and {_MOST_SHRINKAGE} times the packed size"
                )
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"it is packed in a way that torch does not read; {HOW_TO_EXPORT}")
            with archive.open(member) as stream:
                text = stream.read(member.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(f"this is not a zip archive, or it is cut short or damaged ({error})") from None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError("its program is not JSON, so the file is damaged") from None


def _program_name(members: list[str]) -> str:
    programs = {found[1]: name for name in members if (found := _PROGRAM.fullmatch(name))}
    if "model" in programs or len(programs) == 1:
        return programs.get("model") or next(iter(programs.values()))
    if programs:
        raise InputError(f"it holds several programs ({some_of(programs)}); save the one to predict alone")
    if _OLD_PROGRAM in members:
        return _OLD_PROGRAM
    if any("/aotinductor/" in name for name in members):
        raise InputError(
            f"this is an AOTInductor package, which holds compiled code and no graph; {HOW_TO_EXPORT}"
        )
    if any(name.endswith("data.pkl") for name in members):
        raise InputError(
            f"this is a pickle from torch.save or TorchScript, not an exported program; {HOW_TO_EXPORT}"
        )
    raise InputError("this zip archive holds no exported program (models/model.json)")
