"""Recipes and layouts: chains of operations written as data."""
