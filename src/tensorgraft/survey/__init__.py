"""Looking at a checkpoint without changing it: `ls`, `info` and `check`."""
