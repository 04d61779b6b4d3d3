"""Spend a reasoning model's thinking tokens well, and prove it on held-out problems."""

__version__ = "0.1.0"
