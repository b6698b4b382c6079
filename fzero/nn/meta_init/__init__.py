"""Giving values to a module that was built on the meta device."""
