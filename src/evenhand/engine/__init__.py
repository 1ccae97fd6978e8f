"""The inference engine: token ids in, tensors out. It depends on no tokenizer, request type or architecture table."""
