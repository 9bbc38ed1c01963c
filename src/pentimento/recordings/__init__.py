"""Representational drift in neural recordings: what a decoder loses over days, and a new one for each day.

The public calls are in `diagnose.py`, `repair.py`, `decode.py` and `table.py`. Nothing is imported here, so that
drawing a report does not load the computation.
"""
