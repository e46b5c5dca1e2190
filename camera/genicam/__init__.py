"""GenICam cameras, accessed through a GenTL producer."""
