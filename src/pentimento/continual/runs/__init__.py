"""Read and store a run: its keys, its tasks and their checks, and the folder that holds it."""
