"""Setting up for the verbs device: from a GID to a connection with its owner."""
