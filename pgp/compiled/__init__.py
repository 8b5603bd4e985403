"""Numba routines as PyTensor Ops: compiled once, cached on disk, and free of the GIL."""
