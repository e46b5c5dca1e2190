"""Inference backends for the CPU and the GPU."""
