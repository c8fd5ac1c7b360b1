"""Operations: plain functions from checkpoints to a checkpoint, which move no tensor data."""
