"""Sweep a model's thinking budgets on MATH. The same as `thinktrim sweep`."""

from thinktrim.cli import script

if __name__ == "__main__":
    script("sweep")
