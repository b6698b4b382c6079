"""Function transforms over sharded trees."""
