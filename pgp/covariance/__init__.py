"""The covariance operator: two interfaces, the wrappers, and one folder for each structure."""
