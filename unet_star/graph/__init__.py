"""Exact rewrites of a lowered graph, and the order in which its nodes are visited."""
