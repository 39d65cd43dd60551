"""Comparisons of trainers: `compare`, `sweep`, `advise`, and their reports."""
