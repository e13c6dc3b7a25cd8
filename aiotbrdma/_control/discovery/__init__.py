"""Finding the rails that two hosts share, from one that reaches the peer."""
