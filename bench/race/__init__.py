"""The race: whole MoE layers, timed beside other libraries' kernels."""
