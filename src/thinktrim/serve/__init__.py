"""An OpenAI-compatible endpoint that runs the same jobs as `solve`, on either engine."""
