"""Reports on Hugging Face checkpoints.

`diagnosis` and `repaired` hold the two reports. Each is assembled from parts (`parts`), one for each thing that was
measured: `skills`, `responses`, `old_data`, `texts`, `steps` and `retention`. `gate` judges the same measurements for
`--fail-above`, and `commands` writes the command with which a report ends.
"""
