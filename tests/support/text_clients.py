"""Calls a server with Cohere's and LangChain's clients, from their own environment, and prints what they saw."""

import json
import sys

import cohere
import openai
import tiktoken
from langchain_openai import OpenAIEmbeddings

base, query, texts = sys.argv[1], *json.loads(sys.argv[2])
first, second = cohere.Client(api_key="none", base_url=base), cohere.ClientV2(api_key="none", base_url=base)
seen = {}
reply = first.rerank(query=query, documents=[{"text": text} for text in texts], return_documents=True)
seen["v1"] = [[result.index, result.relevance_score, result.document.text] for result in reply.results]
reply = second.rerank(model="reranker", query=query, documents=texts, top_n=2)
seen["v2"] = [[result.index, result.relevance_score] for result in reply.results]
try:
    second.rerank(model="reranker", query=query, documents=[])
except cohere.BadRequestError as error:
    seen["error"] = error.body

settings = {"model": "mean", "base_url": f"{base}/v1", "api_key": "none", "max_retries": 0}
seen["langchain"] = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_documents(texts)


class ForeignVocabulary:
    """Stands in for OpenAI's vocabulary, which tiktoken would download."""

    def encode_ordinary(self, text):
        return [len(word) for word in text.split()]


tiktoken.encoding_for_model = lambda name: ForeignVocabulary()
try:
    OpenAIEmbeddings(**settings).embed_documents(texts)
except openai.BadRequestError as error:
    seen["ids"] = error.body["message"]
print(json.dumps(seen))
