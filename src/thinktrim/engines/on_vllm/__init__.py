"""All that touches vLLM's internals is in this folder."""
