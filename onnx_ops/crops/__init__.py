"""A model at other input sizes: which sizes it takes, and which crops give the same values as the whole volume."""
