"""From measurements to a cluster, and back again to check it."""
