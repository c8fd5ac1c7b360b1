"""What tensorgraft knows of model families, as tables."""
