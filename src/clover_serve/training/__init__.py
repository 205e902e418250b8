"""Fitting a drafter to the target."""
