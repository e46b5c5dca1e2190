"""The register of the plant's chains in a running service."""
