"""Pin detection: from a frame to refined ellipses."""
