"""Plain descriptions of weights, tokens, routing and problems. No kernels."""
