"""What a run is: its keys, its typed tasks and their checks, and the folder that stores it."""
