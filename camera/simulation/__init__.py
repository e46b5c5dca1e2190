"""Synthetic images of chains with exact ground truth."""
