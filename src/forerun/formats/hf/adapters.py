"""A PEFT folder: what its adapters are, and which model they are for."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from forerun.errors import InputError
from forerun.files import about, user_path
from forerun.formats.hf.configuration import read_json
from forerun.validation import validated

_FILE = "adapter_config.json"


class _Adapter(BaseModel):
    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    r: int = Field(8, ge=1)
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    lora_dropout: float = Field(0, ge=0, lt=1)
    modules_to_save: list[str] | None = None
    layers_to_transform: list[int] | int | None = None
    rank_pattern: dict[str, int] | None = None
    target_parameters: list[str] | None = None
    use_dora: bool = False


def adapter_file(source: str) -> Path | None:
    """If `source` is a PEFT folder with no model of its own, or its configuration."""
    path = user_path(source)
    with about(path):
        if path.name == _FILE:
            return path
        return path / _FILE if (path / _FILE).is_file() and not (path / "config.json").exists() else None


def _read(path: Path) -> _Adapter:
    with about(path):
        adapter = validated(_Adapter, read_json(path))
        if adapter.peft_type.strip().upper() != "LORA":
            raise InputError(f"its adapters are {adapter.peft_type}, and only LoRA's are modelled")
        if other := next(
            filter(adapter.__getattribute__, ("use_dora", "rank_pattern", "target_parameters")), None
        ):
            raise InputError(
                f'its "{other}" is not modelled; give the base model, with --lora {adapter.r}, for plain LoRA'
            )
        return adapter


def base_model(path: Path) -> str:
    if not (name := _read(path).base_model_name_or_path):
        raise InputError(f"{path} names no base model; give that as hf:NAME, with --lora {path.parent}")
    return name


def adapter_options(source: str | Path) -> dict[str, Any]:
    """The bindings that a PEFT folder stands for."""
    path = user_path(source)
    adapter = _read(path if path.name == _FILE else path / _FILE)
    named, layers = adapter.target_modules, adapter.layers_to_transform
    if named is None:
        raise InputError(f'{path} has no "target_modules"; give --lora {adapter.r} and --lora-targets')
    targets = named if isinstance(named, list) else [] if named == "all-linear" else [f"re:(?:{named})$"]
    if layers not in (None, []) and not isinstance(named, str):
        targets = [
            f"{layer}.*{target}"
            for layer in ([layers] if isinstance(layers, int) else layers)
            for target in targets
        ]
    spared = adapter.exclude_modules or []
    return {
        "lora": adapter.r,
        "lora_targets": tuple(targets),
        "lora_dropout": adapter.lora_dropout or None,
        "trainable": tuple(adapter.modules_to_save or ()),
        "freeze": tuple(spared if isinstance(spared, list) else [f"re:(?:{spared})$"]),
    }
