"""Fast multi-rank pytest; count, emulate and check graph capture and replay without a GPU."""
