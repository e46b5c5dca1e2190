"""The error type of `models`, and the installation hint for torch."""

TORCH_INSTALL_HINT = (
    "Install pinpitch's extra `torch`: in a clone, "
    "`uv tool install --force --python 3.14 '.[torch]'`, "
    "or `pip install '.[torch]'` in a virtual environment"
)


class ModelError(Exception):
    """Weights or training data cannot be used. The message is shown to the user."""
