"""INLP, SentenceDebias and LEACE."""
