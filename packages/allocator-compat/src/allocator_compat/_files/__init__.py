"""Reading and writing snapshots, and reading out-of-memory messages."""
