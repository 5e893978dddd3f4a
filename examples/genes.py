"""Find the classes of leukaemia in Golub's expression data by consensus over random starts."""

import matplotlib.pyplot as plt
import numpy as np
from datasets import REAL, load
from scipy.cluster.hierarchy import fcluster, leaves_list, linkage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform
from sklearn.metrics.cluster import contingency_matrix

import jnmf

RANKS, RESTARTS = ([2, 3, 4, 5], 50) if REAL else ([3], 10)

data = load("golub")
subtypes = data.label_names[data.labels]
types = np.array([name[:3] for name in subtypes])  # ALL-B and ALL-T are both ALL


def share_matched(clusters, classes):
    """The percentage of samples in the cluster that is matched with their class."""
    table = contingency_matrix(classes, clusters)
    return 100 * table[linear_sum_assignment(table, maximize=True)].sum() / len(classes)


figure, axes = plt.subplots(1, len(RANKS), figsize=(4.2 * len(RANKS), 4.4), layout="constrained")
for axis, rank in zip(np.ravel(axes), RANKS, strict=True):
    agreed = jnmf.consensus(data.X, rank, jnmf.kl(), restarts=RESTARTS)
    together = agreed.coclustering()
    tree = linkage(squareform(1 - together), "average")
    line = f"rank {rank}: cophenetic {agreed.cophenetic:.3f}, stability {agreed.stability.min():.2f}"

    # The diagnoses only score the clusters, at the two ranks that have a matching set of classes.
    if rank <= 3:
        classes = types if rank == 2 else subtypes
        baseline = fcluster(linkage(data.X, "average", "correlation"), rank, "maxclust")
        line += f", NMF {share_matched(fcluster(tree, rank, 'maxclust'), classes):.1f}"
        line += f", hierarchical {share_matched(baseline, classes):.1f}"
    print(line)

    order = leaves_list(tree)
    image = axis.imshow(together[np.ix_(order, order)], cmap="Blues", vmin=0, vmax=1)
    axis.set(title=f"rank {rank}, cophenetic {agreed.cophenetic:.3f}", xticks=[])
    axis.set_yticks(range(len(order)), subtypes[order], fontsize=6)
    for tick, label in zip(axis.get_yticklabels(), data.labels[order], strict=True):
        tick.set_color(f"C{label}")
figure.colorbar(image, label="share of runs that put two samples together", shrink=0.8)
figure.savefig("genes.png", dpi=130)
