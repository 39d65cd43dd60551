"""The record of a run: its tables, its plots and its file."""
