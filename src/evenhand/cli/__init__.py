"""Options in, tables and progress out."""
