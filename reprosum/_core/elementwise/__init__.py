"""The elementary functions, Philox, and the formulas of the mode's recipes."""
