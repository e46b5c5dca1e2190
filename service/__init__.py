"""Pins to decisions: the gauge, the lines, their alarms, the store, the API and the command."""
