"""20 Newsgroups: topics, their coherence against LDA's, and classification with tf-idf weights."""

import numpy as np
from datasets import REAL, load
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

import jnmf

TOPICS, RANK, BACKGROUNDS = (20, 50, [0.01, 0.1, 1]) if REAL else (4, 4, [1])

data = load("20news")
is_test = data.is_test.astype(bool)
counts, labels = (data.X[~is_test], data.X[is_test]), (data.labels[~is_test], data.labels[is_test])
# Rows get unit length, or the few longest documents would take all the components.
frequencies = [normalize(part) for part in counts]
tfidf = list(map(TfidfTransformer().fit(counts[0]).transform, counts))


def coherence(H):
    """The mean NPMI of the pairs among each topic's ten top words, by the test documents that hold them."""
    scores = []
    for words in np.argsort(H, axis=1)[:, -10:]:
        present = (counts[1][:, words] > 0).toarray().astype(float)
        joint, (i, j) = present.T @ present / len(present), np.triu_indices(10, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            npmi = np.log(joint[i, i] * joint[j, j]) / np.log(joint[i, j]) - 1
        scores.append(np.where(joint[i, j] > 0, npmi, -1))
    return np.mean(scores)


topics = jnmf.factorize(tfidf[0], TOPICS)
lda = LatentDirichletAllocation(TOPICS, max_iter=30 if REAL else 10, random_state=0).fit(counts[0])
print(f"NMF on tf-idf: coherence {coherence(topics.H):.3f}")
print(f"KL NMF on counts: coherence {coherence(jnmf.factorize(counts[0], TOPICS, jnmf.kl()).H):.3f}")
print(f"LDA on counts: coherence {coherence(lda.components_):.3f}")
jnmf.plot.components(topics, names=data.feature_names).savefig("newsgroups.png")


def accuracies(X, weights=(None, None)):
    """A linear SVM's accuracy for each C: on a fifth of the training documents, and on the test."""
    fit = jnmf.factorize(X[0], RANK, jnmf.frobenius(weights[0]))
    new = jnmf.transform(X[1], fit.H, jnmf.frobenius(weights[1]), same_rows=True)
    W, new, held = normalize(fit.W), normalize(new), np.arange(len(fit.W)) % 5 == 0
    svms = [LinearSVC(C=C).fit(W[~held], labels[0][~held]) for C in (1, 10, 100)]
    return [(svm.score(W[held], labels[0][held]), svm.score(new, labels[1])) for svm in svms]


methods = {
    "plain": accuracies(frequencies),
    "tf-idf weights": [
        pair
        for background in BACKGROUNDS
        for pair in accuracies(frequencies, [jnmf.weights.tfidf(part, background) for part in counts])
    ],
    "plain on tf-idf": accuracies(tfidf),
}
for name, pairs in methods.items():
    print(f"{name}: accuracy {100 * max(pairs, key=lambda pair: pair[0])[1]:.1f}")
print(
    f"all words, no NMF: accuracy {100 * LinearSVC().fit(tfidf[0], labels[0]).score(tfidf[1], labels[1]):.1f}"
)
