"""A model of the caching allocator, and the requests that drive it."""
