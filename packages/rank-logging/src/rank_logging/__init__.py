"""Choose which ranks log, and name the rank that broke or slows a PyTorch job."""
