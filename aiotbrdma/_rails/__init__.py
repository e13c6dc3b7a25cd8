"""Setting rails up, one module for each kind."""
