"""The cost rules of TensorFlow's Grappler: its rates, its op rules and its placer."""

from forerun.costs.grappler.model import cost_model_named

__all__ = ["cost_model_named"]
