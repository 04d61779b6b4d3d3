"""Budget policies: a small Flax network reads hidden states and decides how long to think."""
