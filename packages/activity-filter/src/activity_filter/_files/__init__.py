"""Reading, cutting, merging and summarising trace files. Nothing here imports torch."""
