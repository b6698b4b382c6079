"""`python -m fzero.demo`: train a small GPT on real text, sharded over local or launched ranks."""
