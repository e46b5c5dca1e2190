"""A line's child process, which acquires frames and measures them."""
