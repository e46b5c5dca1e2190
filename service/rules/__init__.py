"""The rules that turn measurements into conditions and verdicts. No I/O and no clock."""
