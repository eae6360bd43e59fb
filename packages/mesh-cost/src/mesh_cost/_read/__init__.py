"""Readers of nccl-tests output, CSV and profiler traces."""
