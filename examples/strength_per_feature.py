"""Learn one penalty strength per feature by gradient, which no grid could search.

Half of the 40 features carry a rank-4 signal. The other half are noise, which the two spare
components of a rank-6 fit would otherwise learn.
"""

import numpy as np

import jnmf

rng = np.random.default_rng(0)
signal = rng.gamma(1, 1, (200, 4)) @ np.hstack([rng.gamma(1, 0.5, (4, 20)), np.zeros((4, 20))])
X = signal + rng.normal(size=signal.shape) * np.repeat([0.5, 2.0], 20)


def ridge(strength):
    # The hidden cells get no term of their own, so that the ridges alone regularise.
    return jnmf.frobenius(missing="ignore") + jnmf.l2(1.0, on="W") + jnmf.l2(strength, on="H")


for name, start in [("one strength", 5.0), ("one per feature", np.full(40, 5.0))]:
    tuned = jnmf.tune(X, 6, ridge, {"strength": start}, holdout=0.3, steps=80, allow_negative=True)
    error = np.linalg.norm(tuned.fit.W @ tuned.fit.H - signal) / np.linalg.norm(signal)
    print(f"{name}: error against the clean signal {error:.3f}")
on_signal, on_noise = np.median(tuned.params["strength"].reshape(2, 20), axis=1)
print(f"median strength: {on_signal:.1f} on the signal, {on_noise:.1f} on the noise")
