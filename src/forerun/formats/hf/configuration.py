"""Finding a model's config.json, in a folder or on the hub. No weights and no code are fetched."""

import json
import re
from contextlib import suppress
from errno import ENOSPC
from os.path import exists
from pathlib import Path
from typing import Any

from forerun.cache import cached
from forerun.errors import InputError, missing_extra
from forerun.files import about, home, read_text, user_path
from forerun.formats.hf.checkpoint import QUANTISATION, SIDE_FILES
from forerun.formats.messages import FOR_GGUF, hub_name_in

CHOSEN_CLASS = "forerun_architecture"
"""A key that forerun adds to a configuration, for a class to build in place of the one that it names."""
IN_FLOAT16 = "forerun_float16"
"""Another such key: the trace stands for float16, beside which the class keeps more weights in float32."""
FUSED_SCANS = "forerun_fused_scans"
"""And another: each recurrent layer is traced as the one kernel that engines have for it."""
MOST_LAYERS = 4096

_FILE, _MODULES = "config.json", "modules.json"
_MOST_BYTES = 16 << 20
_CHECKPOINT_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_PART = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(rf"({_PART}(?:/{_PART})?)(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_LAYERS = re.compile(r"(?!.*per_)((n|num)_\w*(layers?|blocks)|\w*coder_layers|layers|depths?)")
_NAMED_AS_QUANTISED = re.compile("fp[48]|awq|gptq|int[48]|w[48]a|quant|bit", re.IGNORECASE)
_LANGUAGE_HEAD = re.compile("LM|PreTraining|ConditionalGeneration")
_MODULES_THAT_USE_A_HEAD = re.compile("MLM|Splade|sparse_encoder|cross_encoder")
_OR_FOLDER = f"or put its {_FILE} in a folder and name it as hf:FOLDER"
_REMEDIES = {
    401: "log in again with `hf auth login`, and check that HF_TOKEN is not an old token",
    403: "check on the hub that your account and token may read it",
    404: "check the name",
}
_DIFFUSERS = (
    "this is a diffusers model, which hf: does not read; in Python, load it and give one of its modules, "
    "such as the UNet, to forerun.predict(module, example_inputs=...)"
)


def find_configuration(source: str) -> dict[str, Any]:
    """A folder of that name comes before the hub. What the hub gave is kept, and it is not asked again."""
    if source and exists(local := user_path(source)):  # noqa: PTH110 (Path raises on a long name)
        return _from_folder(local)
    source = hub_name_in(source) or source
    if not (named := _HUB_NAME.fullmatch(source)):
        raise InputError(f'"hf:{source}" is neither a folder nor a name like hf:openai-community/gpt2')
    path = home() / "hf" / "configurations" / f"{source.replace('/', '--')}.json"
    found = cached(path, _FILE, read=_load, make=lambda: _from_hub(*named.groups()), encode=json.dumps)
    return _for_embeddings(found, "") if source.startswith("sentence-transformers/") else found


def _from_folder(local: Path) -> dict[str, Any]:
    path = local / _FILE if local.is_dir() else local
    folder = path.parent
    with about(local):
        if path.suffix == ".gguf" or (not path.exists() and any(folder.glob("*.gguf"))):
            raise InputError(FOR_GGUF)
        for other in (folder / "adapter_config.json", folder / "model_index.json"):
            if not path.exists() and other.is_file():
                path = other
        configuration = _load(path)
        if not (configuration.get("dtype") or configuration.get("torch_dtype")):
            configuration |= _checkpoint_dtype(folder)
        if side := next(filter(Path.is_file, (folder / name for name in SIDE_FILES)), None):
            configuration = _with_side_file(configuration, side)
        if (folder / _MODULES).is_file():
            return _for_embeddings(configuration, read_text(folder / _MODULES, _MOST_BYTES))
        is_for_embeddings = (folder / "sentence_bert_config.json").exists() or (folder / "1_Pooling").exists()
    return _for_embeddings(configuration, "") if is_for_embeddings else configuration


def _with_side_file(configuration: dict[str, Any], path: Path) -> dict[str, Any]:
    """What the configuration itself says of quantisation comes first."""
    with about(path):
        stated = read_json(path)
    own = configuration.get(QUANTISATION) or {}
    if not isinstance(stated, dict) or not isinstance(own, dict):
        return configuration
    inner = stated.get("quantization")
    return configuration | {QUANTISATION: (inner if isinstance(inner, dict) else stated) | own}


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, _MOST_BYTES), object_hook=_within_limits)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not JSON ({error})") from None


def _checkpoint_dtype(folder: Path) -> dict[str, str]:
    """Like transformers, take the type of the first float in the checkpoint. Only its header is read."""
    shards = sorted(filter(Path.is_file, folder.glob("model*.safetensors")))
    with suppress(OSError, ValueError, LookupError, AttributeError, TypeError, RecursionError):
        with shards[0].open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_BYTES)))
        stored = [header[name].get("dtype") for name in sorted(header)]
        if dtype := next(filter(None, map(_CHECKPOINT_DTYPES.get, stored)), None):
            return {"dtype": dtype}
    return {}


def _from_hub(name: str, revision: str | None) -> dict[str, Any]:
    configuration = _load(_download(name, _FILE, revision))
    if (backbone := hub_backbone(configuration)) and _HUB_NAME.fullmatch(backbone):
        own = configuration.get("backbone_kwargs")
        stated = _load(_download(backbone, _FILE, None)) | (own if isinstance(own, dict) else {})
        configuration |= {"backbone": None, "backbone_kwargs": None, "backbone_config": stated}
    if QUANTISATION not in configuration and _NAMED_AS_QUANTISED.search(name):
        for file in SIDE_FILES:
            with suppress(InputError):
                configuration = _with_side_file(configuration, _download(name, file, revision))
                break
    if _LANGUAGE_HEAD.search(str(configuration.get("architectures"))):
        with suppress(InputError):  # most models have no such file
            modules = read_text(_download(name, _MODULES, revision), _MOST_BYTES)
            if "sentence_transformers" in modules:
                return _for_embeddings(configuration, modules)
    return configuration


def hub_backbone(configuration: dict[str, Any]) -> str | None:
    """A part of the model that is given by the name of a repository alone."""
    name = configuration.get("backbone") or configuration.get("architecture")
    is_elsewhere = isinstance(name, str) and ("/" in name or ":" in name)
    return name if is_elsewhere and not configuration.get("backbone_config") else None


def _for_embeddings(configuration: dict[str, Any], modules: str) -> dict[str, Any]:
    """sentence-transformers runs the base model, whatever language head the checkpoint was trained with."""
    named = configuration.get("architectures")
    if _MODULES_THAT_USE_A_HEAD.search(modules) or (named and not _LANGUAGE_HEAD.search(str(named))):
        return configuration
    base = "AutoModelForTextEncoding" if configuration.get("is_encoder_decoder") else "AutoModel"
    return {CHOSEN_CLASS: base} | configuration


def _load(path: Path) -> dict[str, Any]:
    with about(path):
        stated = read_json(path)
        configuration = stated if isinstance(stated, dict) else {}
        if "pretrained_cfg" in configuration:  # as timm saves a model
            configuration.setdefault("model_type", "timm_wrapper")
        if isinstance(configuration.get("model_type"), str):
            return configuration
        if "_diffusers_version" in configuration or path.name == "model_index.json":
            raise InputError(_DIFFUSERS)
        if "peft_type" in configuration or path.name == "adapter_config.json":
            base = configuration.get("base_model_name_or_path") or "ORG/NAME"
            raise InputError(
                f"this is a PEFT adapter, not a model; predict its base model, hf:{base}, which costs the "
                "same as the merged model, or add --mode train to fine-tune the adapter"
            )
        raise InputError('it has no "model_type", so it is not the configuration of a transformers model')


def _within_limits(part: dict[str, Any]) -> dict[str, Any]:
    for key in filter(_LAYERS.fullmatch, part if "model_type" in part else ()):  # not a table of labels
        for count in part[key] if isinstance(part[key], list) else [part[key]]:
            if isinstance(count, int) and count > MOST_LAYERS:
                raise InputError(f'"{key}" is {count:,}, and the limit is {MOST_LAYERS:,} layers')
    return part


def _download(name: str, file: str, revision: str | None) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise missing_extra("tracing an hf: model", "torch") from None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the errors of its HTTP client come through as they are
        raise InputError(f"cannot fetch hf:{name}; {_problem(error, revision)}, {_OR_FOLDER}") from error


def _problem(error: BaseException, revision: str | None) -> str:
    from huggingface_hub import errors

    cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    response = getattr(cause, "response", None)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "it is not cached, and offline mode is on: unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, and log in with `hf auth login`"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f'it has no revision "{revision}": check the name'
    if isinstance(cause, errors.EntryNotFoundError) and response is not None:
        return (
            f"it has no {_FILE}, as with GGUF files, PEFT adapters and diffusers pipelines: "
            "name the transformers model that it was made from"
        )
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "the hub has no such model for you: check the name, log in with `hf auth login`"
    if response is not None:
        status, reason = response.status_code, response.headers.get("X-Error-Message", "")
        said = "".join(filter(str.isprintable, reason[:300])) or response.reason_phrase
        remedy = _REMEDIES.get(status, "try again later")
        return f'the hub answers {status}, "{said}": {remedy}'
    if isinstance(cause, OSError) and (cause.filename or cause.errno == ENOSPC):
        why = f"{cause.filename or 'its disk'}: {cause.strerror}"
        return f"the hub's cache cannot be written ({why}): set HF_HUB_CACHE to a writable folder"
    return f"the hub cannot be reached ({type(cause).__name__}): try again with a network"
