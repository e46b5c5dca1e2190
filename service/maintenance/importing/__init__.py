"""Turns the rows of a spreadsheet, as people keep one, into chains and their readings."""
