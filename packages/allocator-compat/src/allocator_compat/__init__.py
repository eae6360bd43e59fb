"""One caching-allocator API on every torch; explain an OOM and find the setting that fixes it."""
