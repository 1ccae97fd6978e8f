"""The `rescale` method."""
