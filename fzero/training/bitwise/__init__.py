"""What `bitwise=True` changes, so that no rounding depends on the mesh or on the stage."""
