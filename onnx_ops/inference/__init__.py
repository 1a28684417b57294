"""A model as it is deployed: run without lowering, its peak memory, and sliding windows."""
