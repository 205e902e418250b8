"""The HTTP server. Each protocol translates to one `Order` and from one stream of `Step`s."""
