"""Factorize scikit-learn's handwritten digits into strokes, and save a picture of them."""

import numpy as np
from sklearn.datasets import load_digits

import jnmf

X = load_digits().data
fit = jnmf.factorize(X, 15)
print(fit)
print(f"relative error: {np.linalg.norm(X - fit.W @ fit.H) / np.linalg.norm(X):.3f}")
jnmf.plot.components(fit, shape=(8, 8)).savefig("digits.png")
print("saved digits.png")
