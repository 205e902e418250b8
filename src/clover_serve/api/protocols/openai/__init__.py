"""OpenAI's Chat Completions and Completions protocols."""
