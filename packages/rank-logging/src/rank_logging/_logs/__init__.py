"""The half that reads what a job left behind. It never imports torch."""
