"""Machine code for routines, and the PyTensor Ops that run it. No Gaussian process is known here."""
