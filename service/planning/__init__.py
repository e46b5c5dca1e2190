"""Selects the camera and lens for a line, and estimates the accuracy that they give."""
