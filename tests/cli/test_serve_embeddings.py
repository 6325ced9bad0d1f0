"""`serve` gives what `embed` and `rerank` give."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

from harness import downloaded, vectors_of
from served_models import post, serve, user
from tiny_models import BEGIN

TEXTS = ["one", "another text", "a third, " * 20]


def test_embeddings(model):
    flags = ["-m", model, "--pooling", "mean"]
    expected = vectors_of("embed", TEXTS, *flags, "-dev", "cpu")
    close = pytest.approx(expected, abs=1e-6)
    with serve(*flags, "--embeddings", "-np", 2) as server, ThreadPoolExecutor(6) as pool:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

        def embed(texts, **request):
            return np.array(
                [row.embedding for row in client.embeddings.create(model="any", input=texts, **request).data]
            )

        for vectors in pool.map(embed, [TEXTS] * 6):
            assert vectors == close
        assert embed([[BEGIN, *text.encode()] for text in TEXTS], encoding_format="float") == close
        start = expected[0, :8]
        assert embed(TEXTS[0], dimensions=8)[0] == pytest.approx(start / np.linalg.norm(start), abs=1e-5)
        assert np.array([row["embedding"][0] for row in server.json("/embedding", {"content": TEXTS})]) == close

        llama = ollama.Client(server.url)
        assert np.array(llama.embed("any", TEXTS).embeddings) == close
        assert llama.embeddings("any", TEXTS[0]).embedding == pytest.approx(expected[0], abs=1e-6)
        assert llama.embed("any", "a" * 600, truncate=True).prompt_eval_count == 512
        with pytest.raises(ollama.ResponseError, match="input 1: it has 601 tokens"):
            llama.embed("any", ["a", "a" * 600])
        assert post(server, "/v1/chat/completions", {"messages": user("a")}).status_code == 501
        assert post(server, "/v1/rerank", {"query": "a", "documents": TEXTS}).status_code == 501


@pytest.mark.real_model
def test_reranking():
    flags = ["-hf", downloaded("cross-encoder/ms-marco-MiniLM-L6-v2"), "--offline"]
    query, documents = "What do pandas eat?", ["Oslo is in Norway.", "Pandas eat bamboo.", "Pandas are bears."]
    scores = vectors_of("rerank", documents, "--query", query, *flags, "-dev", "cpu")[:, 0]
    with serve(*flags, "--reranking") as server:
        request = {"query": query, "documents": documents, "top_n": 2, "return_documents": True}
        assert server.json("/v1/rerank", request)["results"] == [
            {"index": i, "relevance_score": pytest.approx(scores[i], abs=1e-5), "document": {"text": documents[i]}}
            for i in (1, 2)
        ]
