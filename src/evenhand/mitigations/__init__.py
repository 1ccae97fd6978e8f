"""Ways to reduce bias, one module a method."""
