"""Opening and saving: where formats and the engine meet."""
