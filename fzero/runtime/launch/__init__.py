"""Start-up under a launcher: reading its variables, and finding the other processes."""
