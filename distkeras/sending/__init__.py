"""Copies of the live model, for the driver and the workers, and the check that they are the model."""
