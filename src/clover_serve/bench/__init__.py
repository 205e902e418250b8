"""Measures an OpenAI-compatible server from the outside: `protocol` says what is asked, `client` times it."""
