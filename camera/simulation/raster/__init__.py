"""Rasterizes moving, wearing chains through a calibrated camera, with exact ground truth."""
