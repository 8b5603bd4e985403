"""The Gaussian algebra behind `pgp.Conditional` and behind each draw of a `pgp.Posterior`."""
