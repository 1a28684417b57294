"""A statistical guarantee from random draws, for any model that onnxruntime runs. docs/assess.md derives it."""
