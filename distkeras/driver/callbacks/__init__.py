"""Calls Keras callbacks on the driver as `fit` would, and finds out what they read and change."""
