"""One frozen dataclass a stage: the only home of each default, and the source of its flags."""
