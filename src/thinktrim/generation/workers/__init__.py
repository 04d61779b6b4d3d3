"""Where tasks are solved: on one engine in this process, or on a crew of engines in others."""
