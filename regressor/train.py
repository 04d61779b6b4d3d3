"""Fits the budget policies. The same as `thinktrim fit`."""

from thinktrim.cli import script

if __name__ == "__main__":
    script("fit")
