"""Measures a frame, a photo or a recording, and presents the result."""
