"""A model: its identity, prompts, thinking markers and weights."""
