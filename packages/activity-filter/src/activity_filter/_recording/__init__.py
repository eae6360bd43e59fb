"""What runs inside the job, and the process that finishes its traces."""
