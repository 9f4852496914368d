"""From a path or a live object to the reader of its format."""

import re
from importlib import import_module
from os import PathLike
from pathlib import Path

from forerun.errors import InputError, suggest
from forerun.files import about, user_path
from forerun.formats.messages import FOR_GGUF, HOW_TO_EXPORT, hub_name_in
from forerun.graph.workload import Model

# Each module has `read(source) -> Model`, and is imported only when it is needed.
_BY_SUFFIX = {".onnx": "onnx", ".pt2": "torch.model", ".json": "tasks"} | dict.fromkeys(
    (".pb", ".pbtxt", ".meta", ".keras"), "tensorflow"
)
_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_BY_CLASS = {"ModelProto": "onnx", "ExportedProgram": "torch.live"} | dict.fromkeys(
    ("GraphDef", "MetaGraphDef", "ConcreteFunction", "PolymorphicFunction", "KerasSaveable"), "tensorflow"
)
_REMEDIES = {
    **dict.fromkeys(
        (".pt", ".pth", ".bin", ".ckpt", ".safetensors"),
        f"For a transformers model, give hf:ORG/NAME; for any other PyTorch module, {HOW_TO_EXPORT}",
    ),
    **dict.fromkeys((".h5", ".hdf5"), 'Load it in Keras, and save it with model.save("model.keras")'),
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LFS_POINTER = b"version https://git-lfs"


def open_model(source: object, example_inputs: object = None, *, to_train: bool = False) -> Model:
    if any(base.__module__ == "torch.nn.modules.module" for base in type(source).__mro__):
        from forerun.formats.torch.live import read_module

        return read_module(source, example_inputs, to_train=to_train)
    if example_inputs is not None:
        raise InputError("example_inputs are only for a torch.nn.Module")
    if isinstance(source, Model):
        return source
    if isinstance(source, str) and source.strip().lower().startswith("hf:"):
        return _read("hf", source.strip()[3:].strip())
    if not isinstance(source, str | PathLike):
        for base in type(source).__mro__:
            if base.__name__ in _BY_CLASS:
                return _read(_BY_CLASS[base.__name__], source)
        raise InputError(f"cannot load a {type(source).__name__}: expected a path or {', '.join(_BY_CLASS)}")
    path = user_path(source)
    if (name := hub_name_in(path.as_posix())) and not path.exists():
        raise InputError(f"a model on the Hugging Face hub is named as hf:{name}, not by its address")
    with about(path):
        return _read(_format_of(path), path)


def _format_of(path: Path) -> str:
    if not path.exists():
        beside = [entry.name for entry in path.parent.glob(f"*{path.suffix}")] if path.suffix else []
        hint = suggest(path.name, beside, or_list=False)
        names_a_file = path.suffix.lower() in (*_BY_SUFFIX, *_REMEDIES, ".gguf")
        if not hint and not names_a_file and _HUB_NAME.fullmatch(path.as_posix()):
            hint = f"; a model on the Hugging Face hub is named as hf:{path.as_posix()}"
        raise InputError(f"no such file{hint}")
    for marker in _SAVED_MODELS:
        if (path / marker).is_file():
            _check_start(path / marker)
            return "tensorflow"
    if any((path / name).is_file() for name in ("config.json", "adapter_config.json", "model_index.json")):
        _read("hf", str(path))  # it says what to do with other kinds of folder
        raise InputError(f"this folder holds a transformers configuration; name it as hf:{path}")
    if not path.is_file():
        raise InputError(f"this is not a file, nor a folder that holds {' or '.join(_SAVED_MODELS)}")
    _check_start(path)
    if (suffix := path.suffix.lower()) == ".gguf":
        raise InputError(FOR_GGUF)
    if suffix not in _BY_SUFFIX:
        remedy = f". {_REMEDIES[suffix]}" if suffix in _REMEDIES else f"; it reads {', '.join(_BY_SUFFIX)}"
        raise InputError(f"not a format that forerun reads{remedy}")
    return _BY_SUFFIX[suffix]


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if not start:
        raise InputError("the file is empty")
    if start == _LFS_POINTER:
        raise InputError("this is a Git LFS pointer, not the model; fetch the real file with `git lfs pull`")


def _read(reader: str, source: object) -> Model:
    model: Model = import_module(f"forerun.formats.{reader}").read(source)
    return model
