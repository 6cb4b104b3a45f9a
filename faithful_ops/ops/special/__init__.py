"""Special functions. A float32 result is computed in float64, with shorter polynomials, if the target has it."""
