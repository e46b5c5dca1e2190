"""Maintenance work, repair planning and the wear forecast."""
