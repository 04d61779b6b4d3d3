"""Sweep a model's thinking budgets on AIME. The same as `thinktrim sweep-aime`."""

from thinktrim.cli import script

if __name__ == "__main__":
    script("sweep-aime")
