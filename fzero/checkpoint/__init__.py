"""Saving, loading and exporting. docs/checkpoints.md specifies the format."""
