"""From one file to its text. `records.py` picks the reader for each format of records."""
