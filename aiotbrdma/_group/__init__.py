"""Collectives among ranks. docs/training.md explains how they travel."""
