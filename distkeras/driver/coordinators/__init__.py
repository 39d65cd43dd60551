"""Coordinators get the workers from one sync point to the next, through any fault."""
