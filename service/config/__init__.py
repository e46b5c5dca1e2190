"""The files that users write: a line's, the plant's and a calibration."""
