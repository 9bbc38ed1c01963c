"""Reports on Hugging Face checkpoints.

`diagnosis` and `repaired` hold the two reports. Each is assembled from parts (`parts`), one for each thing that was
measured: `responses`, `old_data`, `texts` and `steps`. `gate` judges the same measurements for `--fail-above`.
"""
