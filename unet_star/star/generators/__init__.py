"""How generators are stored, and the kernels that compute on them."""
