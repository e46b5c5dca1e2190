"""Ellipse, patch and pyramid geometry, shared by inference and training."""
