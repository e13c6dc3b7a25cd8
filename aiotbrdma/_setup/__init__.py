"""What `aiotbrdma setup` changes on a host."""
