"""Many scans against one model, under perturbations or under a protocol."""
