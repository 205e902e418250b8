"""Requests as JSON, validated: the fields that every protocol shares, and the chat format of messages and tools.

The chat format began as OpenAI's. The Python API, tuning data and Ollama's tools use it too, so it lives here.
"""
