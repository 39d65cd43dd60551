"""Runs the workers and the coordinators, unchanged, in one process and in virtual time, with faults on demand."""
