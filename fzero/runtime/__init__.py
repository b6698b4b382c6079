"""The processes of a mesh: starting them, running a call on each, and reporting their failures."""
