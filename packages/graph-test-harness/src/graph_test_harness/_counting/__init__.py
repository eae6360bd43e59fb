"""`count_graphs`: every process writes its events to a `ledger`, and `counts` reads them all."""
