"""Run directories: the manifest, the shards of records, and the planner and executors that compute them."""
