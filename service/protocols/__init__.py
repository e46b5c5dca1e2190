"""The plant's protocols. Each is off until configured, and each serves the same signals."""
