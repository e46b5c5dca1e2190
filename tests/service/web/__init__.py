"""Browser tests. They form a package so that they can share one Chromium process."""
