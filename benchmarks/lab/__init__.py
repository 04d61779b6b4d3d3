"""The laboratory reasoner: a tiny model, trained from a seed, on which each method can be shown."""
