"""The inspection pipeline and its state."""
