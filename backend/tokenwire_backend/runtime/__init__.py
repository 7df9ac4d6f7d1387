"""Runs a model on a device: the choice of kernels, memory sizing, step inputs, graphs and warm-up."""
