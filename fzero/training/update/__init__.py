"""The optimizer's update, in which each rank changes the shards that it owns."""
