"""Plain VNN-LIB properties, bound to their models and put to the engine."""
