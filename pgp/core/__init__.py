"""What every layer uses: arrays or tensors, immutable trees, the memory limit and printing."""
