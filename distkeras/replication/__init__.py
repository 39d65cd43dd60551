"""Clones the live model for the driver and the workers, and verifies that the clones are that model."""
