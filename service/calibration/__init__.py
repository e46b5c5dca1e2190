"""Camera calibration from photos of a board, or from frames of a chain of known pitch."""

SIGMA_TO_U_PCT = 196  # converts a relative standard deviation to a 95 % uncertainty in percent
