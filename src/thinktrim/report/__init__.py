"""Self-contained pages that set runs side by side."""
