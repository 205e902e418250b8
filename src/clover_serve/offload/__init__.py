"""Experts that stay on disk, and the cache of them that a pass reads through."""
