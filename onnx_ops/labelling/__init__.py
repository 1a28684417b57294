"""How a model's outputs become class scores and labels, and the refusal of outputs that are ambiguous."""
