"""Clover at its true size with random weights: the parts of make_pack.py."""
