"""One file for each structure of covariance, behind the interface in `base`."""
