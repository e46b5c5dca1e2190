"""The `pinpitch` command. Commands import their dependencies lazily, which keeps `--help` fast."""
