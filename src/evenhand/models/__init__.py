"""The models that answer requests: local transformers models and OpenAI-compatible servers."""
