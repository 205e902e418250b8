"""The protocols, a folder for each, and what they share: request fields and content blocks."""
