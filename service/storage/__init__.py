"""Persistent state: alarms, the audit trail, laps, tokens and each line's checkpoint."""
