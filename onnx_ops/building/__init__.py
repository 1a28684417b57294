"""What an operator's lowering is written with: values, the builder of layers, and the registry of operators."""
