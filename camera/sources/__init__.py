"""Frame sources that need no GenTL producer: image files, videos and streams."""
