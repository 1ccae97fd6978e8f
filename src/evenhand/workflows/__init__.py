"""The public verbs, which wire the other layers together."""
