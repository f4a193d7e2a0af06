"""One module for each source format, behind the interface in `base.py`."""
