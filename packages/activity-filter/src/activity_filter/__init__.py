"""Profile exactly the activities, ranks and steps asked for; cut and merge huge PyTorch traces."""
