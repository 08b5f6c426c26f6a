"""Upload TF-IDF vectors in sparse batches, and search them on the GPU with PyTorch.

It needs scikit-learn, SciPy, PyTorch and pyarrow, and makes up its own documents:

    python recipes/python/tfidf_in_batches.py
"""

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

import pinframe

DOCUMENTS, BATCH_SIZE = 20_000, 4096
QUERY = "word40 word300 word1200"


def make_documents() -> list[str]:
    """Return documents of 30 words. As in real text, a few words are common and most are rare."""
    words = np.random.default_rng(0).zipf(1.2, (DOCUMENTS, 30)) % 10_000
    return [" ".join(f"word{number}" for number in row) for row in words]


def to_torch(matrix: pinframe.SparseMatrix) -> torch.Tensor:
    """Copy a CSR matrix within its device. For CuPy, `matrix.to_cupy()` does the same."""
    indptr, indices, data = map(torch.from_dlpack, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(indptr, indices, data, matrix.shape, check_invariants=True)


def main() -> None:
    documents = make_documents()
    vectorizer = TfidfVectorizer(dtype=np.float32).fit(documents)

    # The host holds the vectors of only one batch at a time, and no batch is ever made dense.
    batches = [
        pinframe.upload(vectorizer.transform(documents[start : start + BATCH_SIZE]))
        for start in range(0, len(documents), BATCH_SIZE)
    ]
    vectors = pinframe.SparseMatrix.vstack(batches)
    del batches
    print(vectors)

    # The vectors have length 1, so their product with the query is the cosine similarity.
    query = vectorizer.transform([QUERY]).toarray().T
    similarity = (to_torch(vectors) @ torch.from_dlpack(pinframe.upload(query)))[:, 0]

    # A table takes the matrix as a column, so each vector stays with its row.
    table = pinframe.from_columns(
        {"id": np.arange(len(documents)), "vector": vectors, "similarity": similarity}
    )
    best = table.top_k(5, by="similarity")
    ids = best["id"].to_numpy()
    print(f"the documents closest to {QUERY!r} are {ids.tolist()}")

    # Check the answer against SciPy.
    on_host = vectorizer.transform(documents)
    expected = (on_host @ query)[:, 0]
    np.testing.assert_allclose(table["similarity"].to_numpy(), expected, atol=1e-6)
    np.testing.assert_allclose(expected[ids], np.sort(expected)[::-1][:5], atol=1e-6)
    best_vectors = pinframe.SparseMatrix.from_column(best["vector"]).to_scipy()
    np.testing.assert_array_equal(best_vectors.toarray(), on_host[ids].toarray())


if __name__ == "__main__":
    main()
