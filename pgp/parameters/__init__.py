"""Hyperparameters and users' functions, and how they take the values of a posterior draw."""
