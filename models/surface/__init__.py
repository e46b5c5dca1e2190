"""Detects surface defects along a long, narrow part by classifying patches of it."""
