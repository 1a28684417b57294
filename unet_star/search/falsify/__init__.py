"""The search for witnesses. A falsifier yields points of a unit's box, scaled to `[-1, 1]`, and decides nothing:
`Findings.falsify` runs each in onnxruntime."""
