"""Reaching a peer through relays: their map, the routes on it, and a connection's use of them."""
