"""Sharing the secret by a short code."""
