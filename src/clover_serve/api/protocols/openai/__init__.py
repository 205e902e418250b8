"""OpenAI's Chat Completions, Completions and Responses protocols."""
