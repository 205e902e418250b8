"""Messages to tokens, and tokens to reasoning, text and tool calls. No MLX and no HTTP."""
