"""From a snapshot to an answer. Nothing here imports torch."""
