"""`grad_through`: reverse mode through whole training steps."""
