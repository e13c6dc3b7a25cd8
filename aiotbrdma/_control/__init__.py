"""The control plane: making connections, and keeping their rails up."""
