"""What a run tells and stores: the history, the progress bar, checkpoints and diagnostics."""
