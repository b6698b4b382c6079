"""A batch as microbatches: splitting it, seeding each part, and collecting their results."""
