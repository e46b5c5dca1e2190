"""A running line: its thread and command queue, its worker process, and its snapshots."""
