"""What a gradient costs, against a forward solve and against unrolling."""

import jax
import numpy as np

import jnmf

from .cases import FOLDER, digits, load, unit
from .timing import fastest, header, ratio, row

ACCURATE = 0.99


def measure(name, X, rank, objective, tol):
    probe = np.random.default_rng(0).normal(size=(len(X), rank)).astype(np.float32)

    def gradient(X, **options):
        """Its time, its temporary memory, and itself."""
        both = jax.value_and_grad(lambda X: (jnmf.factorize(X, rank, objective, **options).W * probe).sum())
        program = jax.jit(both).lower(X).compile()
        seconds, (_, slope) = fastest(lambda: program(X))
        return (seconds, program.memory_analysis().temp_size_in_bytes, np.asarray(slope, float).ravel())

    fit = jnmf.factorize(X, rank, objective)
    with jax.enable_x64(True):
        reference = gradient(
            X.astype(float), init=(np.asarray(fit.W), np.asarray(fit.H)), tol=1e-8, max_steps=20_000
        )[2]

    def cosine(slope):
        return slope @ reference / np.linalg.norm(slope) / np.linalg.norm(reference)

    forward, _ = fastest(lambda: jnmf.factorize(X, rank, objective, tol=tol))
    seconds, memory, slope = gradient(X)
    for steps in (50, 100, 200, 400, 800, 1600):
        slow, large, unrolled = gradient(X, adjoint=jnmf.Unrolled(), max_steps=steps)
        if cosine(unrolled) >= ACCURATE:
            break
    row(
        name,
        f"{cosine(slope):.4f}",
        seconds,
        ratio(seconds, forward),
        steps,
        f"{cosine(unrolled):.4f}",
        ratio(slow, seconds),
        ratio(large, memory),
    )


def main(arguments):
    header(
        "case",
        "cosine",
        "seconds",
        "of a tight solve",
        "unrolled steps",
        "its cosine",
        "its time",
        "its memory",
    )
    measure("digits, rank 10", unit(digits()), 10, jnmf.frobenius(), 1e-5)
    measure("digits, KL, rank 10", unit(digits()), 10, jnmf.kl(), 1e-4)
    if FOLDER:
        measure("cbcl, rank 20", unit(load("cbcl")), 20, jnmf.frobenius(), 1e-5)
