"""The half that runs inside a job. It imports torch only when called."""
