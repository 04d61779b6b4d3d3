"""Spend a reasoning model's thinking tokens well, and prove it on held-out problems."""
