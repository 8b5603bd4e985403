"""Joins components to their data, and chooses how to solve them."""
