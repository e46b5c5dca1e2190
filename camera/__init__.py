"""Frame sources (cameras, files and the chain simulator) and the camera model."""
