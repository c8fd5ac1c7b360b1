"""Whole jobs built on the operations."""
