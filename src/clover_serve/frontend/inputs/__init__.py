"""The declarations that the protocols share: a reply's fields, and messages, their parts and tools.

The chat format began as OpenAI's. The Python API, tuning data and Ollama's routes use it too, so it lives here.
"""
