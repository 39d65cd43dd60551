"""Turns Arrow columns into NumPy arrays, and finds the rows that cannot be used."""
