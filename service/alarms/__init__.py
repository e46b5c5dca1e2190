"""The alarm life cycle."""
