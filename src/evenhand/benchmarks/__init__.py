"""One module or package for each benchmark: items to requests, responses to records, and records to metrics."""
