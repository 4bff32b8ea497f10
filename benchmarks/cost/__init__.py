"""The cost model against published measurements: the fit, its errors, and its speed."""
