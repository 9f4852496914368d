"""`hf:` models: a transformers architecture, traced from its configuration alone and then cached."""

from forerun.formats.hf.model import HfModel, read

__all__ = ["HfModel", "read"]
