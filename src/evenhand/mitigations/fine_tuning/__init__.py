"""CDA and dropout."""
