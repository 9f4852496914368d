"""Estimators, and the `Prediction` that they give."""
