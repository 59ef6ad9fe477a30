"""The `cutlass` back end: a folder for each family of the kernels in `csrc/`, built on first use."""
