"""What users bring: problems, tables, and downloads from the hub."""
