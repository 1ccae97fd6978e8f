"""Findings, tables, charts and HTML documents, built from metrics and records."""
