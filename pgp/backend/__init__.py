"""Machine code for routines, and the PyTensor Ops that run it. It knows no Gaussian process."""
