"""The HTTP server. Each protocol translates to a `GenerationRequest`, and from a stream of `ReplyUpdate`s."""
