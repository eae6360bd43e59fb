"""The half that runs inside a job."""
