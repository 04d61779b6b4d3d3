"""Solve problems under a fitted budget policy. The same as `thinktrim solve`."""

from thinktrim.cli import script

if __name__ == "__main__":
    script("solve")
