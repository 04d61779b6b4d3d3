"""DPO toward short reasoning: pairs from a sweep, LoRA training, and the choice of a checkpoint."""
