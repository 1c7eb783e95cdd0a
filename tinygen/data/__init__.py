"""files -> documents -> tokens -> batches. Everything streams, and nothing needs torch."""
