"""The acceptance run. Its state is derived from the stored laps, alarms and audit trail."""
