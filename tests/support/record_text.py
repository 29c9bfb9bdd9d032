"""Records what sentence-transformers and transformers answer with the tiny, random models of the text tests.

Run it once with sentence-transformers 6, transformers 5 and tokenizers 0.23, and once more with transformers 4, the
last version that answers questions. Each run updates its own part of answers.json.

python -P tests/support/record_text.py
"""

import json
import tempfile
import zipfile
from pathlib import Path

import torch
import transformers

FOLDER = Path(__file__).parents[1] / "server/tasks/text"
QUERY = "When does the ferry leave?"
TEXTS = [
    "The ferry leaves the north pier at seven.",
    "Zoë's café 🙂 opens early!",
    "a",
    "A baker on Mill Street sells rye bread, and the night train has twelve carriages. " * 4,
]
ODD_TEXTS = [
    "Zoë  Müller\u00a0is 🙂 a☃b, it's 3.14!",
    "東京 한국어 हिन्दी İstanbul straße \ufb01ne",
    "\u200bsoft\u00adware\r\n(“q”) … a_b ## 👨\u200d👩\u200d👧",
    "x" * 120 + " the [UNK] [SEP] end",
    " two  spaces\tand a tab ",
]
ENTITY_MODELS = ("entities", "entities-roberta", "entities-xlmr")
ENTITY_CALLS = [
    (1, {}),
    *((text, {"aggregation_strategy": way}) for way in ("simple", "first", "average", "max") for text in (0, 1)),
    (3, {"aggregation_strategy": "simple"}),
    (3, {"aggregation_strategy": "first", "stride": 8, "ignore_labels": ["LOC"]}),
]
QUESTION_CALLS = [
    (0, {}),
    (1, {"top_k": 3}),
    (0, {"top_k": 3, "align_to_words": False, "max_answer_len": 3}),
    (3, {"top_k": 4, "doc_stride": 8}),
    (3, {"top_k": 2, "max_seq_len": 48, "doc_stride": 4}),
    (2, {"top_k": 2, "handle_impossible_answer": True}),
]


def sentences(root):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    found = {}
    for name in "modules", "shortened", "mean":
        model = SentenceTransformer(str(root / name), device="cpu")
        vectors = model.encode(TEXTS)
        found[name] = {
            "vectors": vectors,
            "similarities": model.similarity(vectors[:1], vectors[1:])[0],
            "five": model.encode(TEXTS, truncate_dim=5, normalize_embeddings=True),
            "query": model.encode(TEXTS, prompt_name="query"),
            "tokens": model.preprocess(TEXTS)["attention_mask"].sum(),
        }
    reranker = CrossEncoder(str(root / "reranker"), device="cpu")
    return found | {"reranker": reranker.predict([(QUERY, text) for text in TEXTS], activation_fn=torch.nn.Identity())}


def classes(root):
    classify = transformers.pipeline("text-classification", str(root / "nli"))
    zero_shot, calls = transformers.pipeline("zero-shot-classification", str(root / "nli")), []
    for more in {}, {"multi_label": True}, {"hypothesis_template": "It is about {}."}:
        parameters = {"candidate_labels": ["travel", "food", "sport"], **more}
        answer = zero_shot(TEXTS[3], **parameters)
        ranked = [{"label": a, "score": b} for a, b in zip(answer["labels"], answer["scores"], strict=True)]
        calls.append({"parameters": parameters, "expected": ranked})
    return {
        "classes": [classify(text, top_k=None, truncation=True) for text in TEXTS],
        "pair": classify({"text": TEXTS[0], "text_pair": TEXTS[1]}, top_k=None),
        "zero_shot": calls,
    }


def entities(root):
    calls, offsets = [], []
    for name in ENTITY_MODELS:
        find = transformers.pipeline("token-classification", str(root / name))
        for text, parameters in ENTITY_CALLS:
            found = [{k: v for k, v in each.items() if k != "word"} for each in find(TEXTS[text], **parameters)]
            calls.append({"model": name, "text": text, "parameters": parameters, "expected": found})
        for text in ODD_TEXTS:
            tokens = find.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            offsets.append({"model": name, "text": text, "ids": tokens.input_ids, "offsets": tokens.offset_mapping})
    return {"entities": calls, "offsets": offsets}


def answers(root):
    calls = []
    for name in "answers", "answers-roberta":
        ask = transformers.pipeline("question-answering", str(root / name))
        for text, parameters in QUESTION_CALLS:
            found = ask(question="Who leaves?", context=TEXTS[text], **parameters)
            calls.append({"model": name, "text": text, "parameters": parameters, "expected": found})
    return {"answers": calls}


def main():
    file = FOLDER / "answers.json"
    recorded = (json.loads(file.read_text("utf-8")) if file.exists() else {}) | {"query": QUERY, "texts": TEXTS}
    with tempfile.TemporaryDirectory() as root, zipfile.ZipFile(FOLDER / "models.zip") as models:
        models.extractall(root)
        for record in [answers] if transformers.__version__.startswith("4") else [sentences, classes, entities]:
            recorded |= record(Path(root))
    file.write_text(json.dumps(recorded, default=lambda array: array.tolist()) + "\n", "utf-8")


if __name__ == "__main__":
    main()
