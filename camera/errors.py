class InputError(Exception):
    """An image, recording or camera cannot be read. The message is shown to the user."""
