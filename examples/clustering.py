"""Cluster COIL20's objects with graph NMF, at the settings of Cai, He, Han and Huang (2011)."""

import matplotlib.pyplot as plt
import numpy as np
from datasets import load
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics import confusion_matrix, normalized_mutual_info_score
from sklearn.preprocessing import normalize

import jnmf

STARTS = 5

data = load("coil20")
X = normalize(data.X)
classes, labels = np.unique(data.labels, return_inverse=True)
rank = len(classes)
with_graph = jnmf.frobenius() + jnmf.graph(jnmf.graphs.knn(X, 5), 100, on="W")


def coefficients(objective, **options):
    return [jnmf.factorize(X, rank, objective, init="random", key=key, **options).W for key in range(STARTS)]


def cluster(points, seed):
    """The k-means cluster of each point, numbered by the object that it is matched with."""
    found = KMeans(rank, n_init=20, random_state=seed).fit_predict(np.asarray(points))
    return linear_sum_assignment(confusion_matrix(found, labels), maximize=True)[1][found]


methods = {
    "pixels": [X] * STARTS,
    "NMF": coefficients(jnmf.frobenius()),
    "graph NMF": coefficients(with_graph),
    "graph NMF, 300 steps": coefficients(with_graph, tol=0, max_steps=300),
    "graph NMF, 3000 steps": coefficients(with_graph, tol=0, max_steps=3000),
}
clusters = {}
for name, runs in methods.items():
    clusters[name] = [cluster(points, seed) for seed, points in enumerate(runs)]
    accuracy = [100 * np.mean(found == labels) for found in clusters[name]]
    nmi = [100 * normalized_mutual_info_score(labels, c, average_method="max") for c in clusters[name]]
    print(f"{name}: accuracy {np.mean(accuracy):.1f}, NMI {np.mean(nmi):.1f}, sd {np.std(accuracy):.1f}")

figure, axes = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
for axis, name in zip(axes, ["NMF", "graph NMF"], strict=True):
    shares = np.mean([confusion_matrix(labels, found, normalize="true") for found in clusters[name]], axis=0)
    image = axis.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ticks = range(0, rank, 2)
    axis.set(title=name, xlabel="cluster", ylabel="object", xticks=ticks, yticks=ticks)
figure.colorbar(image, label="share of the object's views")
figure.savefig("clustering.png")
