"""files -> documents -> tokenizer -> tokens -> batches. Everything streams; no torch."""
