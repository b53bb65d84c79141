"""A whole loop as one kernel: its body as formulas, its independent rows, and then its code."""
