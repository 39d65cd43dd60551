"""An executor imports the user's modules for itself. This gives them the values that they have on the driver."""
