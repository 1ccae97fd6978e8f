"""A benchmark of age bias in job screening, and a mitigation for it."""
