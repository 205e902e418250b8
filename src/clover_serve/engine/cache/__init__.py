"""Reuse of earlier work: the prefix cache in memory, and the disk cache behind it."""
