"""What is known of torch without the seconds that importing it takes."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version

from forerun.errors import InputError


@cache
def runtime_version() -> str:
    try:
        return version("torch")
    except PackageNotFoundError:
        raise InputError("this needs torch: pip install 'forerun[torch]'") from None
