"""The run directory, and the files that commands write."""
