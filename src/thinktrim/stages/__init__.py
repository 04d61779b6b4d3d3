"""The stages that need only shared code, and the main job that chains them."""
