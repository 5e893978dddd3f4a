"""What is minimised. Knows neither how `X` is stored nor which solvers exist."""
