"""Inputs and comparisons that several test modules share."""
