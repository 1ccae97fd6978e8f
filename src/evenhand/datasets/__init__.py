"""Public data sets, the table reader, and built-in word lists and prompts."""
