"""What a module changes during forward: buffers are carried, and other state is refused."""
