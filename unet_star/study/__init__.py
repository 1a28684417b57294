"""All that a task asks about: one deployed function, one scan, their structures, and the limits on those."""
