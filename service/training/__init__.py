"""Offline jobs on labeled images: loading and generating data sets, and evaluating weights."""
