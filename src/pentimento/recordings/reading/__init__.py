"""From files as people save them to one table for each animal, with its days, its numbers and its neurons.

Start at `loading.read_sources`. It finds the files (`locations`, `sidecars`), and reads tables (`table_files`), MATLAB
and NumPy arrays (`array_files`) or NWB files (`nwb`). Arrays are matched across days (`cell_maps`, `cell_ids`) and
stacked (`arrays`). Each way ends in a `source.Source`. The other modules read one kind of value.
"""
