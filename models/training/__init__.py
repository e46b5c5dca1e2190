"""Training: augmentation, tasks, optimizer and loop. The caller loads the samples."""
