"""The ops that scikit-learn, XGBoost and LightGBM models are exported to. Each takes a matrix of samples."""

import numpy as np

from opweave.analysis.effects import Call, Effect, Link, NoRule, Tokens, Use, rule
from opweave.analysis.rules.pointwise import along, unary
from opweave.analysis.symbols import Size, opaque, product, total

_ML = "ai.onnx.ml"
_SAMPLES: list[Link] = [0, Use.MIXED]


def _rows(call: Call, index: int = 0) -> Size:
    shape = call.shape(index)
    if len(shape) != 2:
        raise NoRule("takes its input for a single sample")
    return shape[0]


@rule("Imputer Normalizer Scaler", _ML)
def preprocessor(call: Call) -> Effect:
    _rows(call)
    return along(call, [1])


@rule("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", _ML)
def regressor(call: Call) -> Effect:
    default = opaque("targets", call.node) if "Tree" in call.node.op else 1
    return Effect([(_rows(call), call.get("n_targets", call.get("targets", default)))], [(call.input(0), _SAMPLES)])


@rule("LinearClassifier SVMClassifier TreeEnsembleClassifier", _ML)
def classifier(call: Call) -> Effect:
    rows = _rows(call)
    classes = sum(len(labels) for name, labels in call.node.attributes.items() if name.startswith("classlabels_"))
    # A support vector machine may score pairs of classes, and a linear model has a score for each intercept.
    by_class = "Tree" in call.node.op or len(call.get("intercepts", ())) == classes
    return Effect([(rows,), (rows, classes if by_class else opaque("scores", call.node))], [(call.input(0), _SAMPLES)])


@rule("OneHotEncoder", _ML)
def one_hot_encoder(call: Call) -> Effect:
    effect = unary(call)
    categories = len(call.get("cats_int64s", ())) or len(call.get("cats_strings", ()))
    return Effect([(*call.shape(), categories)], effect.links)


@rule("FeatureVectorizer", _ML)
def feature_vectorizer(call: Call) -> Effect:
    rows = [_rows(call, index) for index in range(len(call.node.inputs))]
    width = total(map(int, call.get("inputdimensions")))
    return Effect([(rows[0], width)], [(value, _SAMPLES) for value in call.node.inputs])


@rule("ArrayFeatureExtractor", _ML)
def array_feature_extractor(call: Call) -> Effect:
    stack, picks = call.shape()[:-1], call.shape(1)
    shape = (*(stack or (1,)), product(picks))
    if not stack:
        return Effect([shape], reshapes=True, source=1)
    # The indices are flattened, which keeps an axis as it is if all others have the size 1.
    own = [len(shape) - 1 if size == shape[-1] != 1 else Use.MOVED for size in picks]
    return Effect([shape], [(call.input(0), [*range(len(stack)), Use.MIXED]), (call.input(1), own)])


@rule("StringNormalizer")
def string_normalizer(call: Call) -> Effect:
    if len(call.get("stopwords", ())) or len(call.shape()) != 1:
        raise NoRule("may drop elements")
    return unary(call)


@rule("Tokenizer", "com.microsoft")
def tokenizer(call: Call) -> Effect:
    texts, shape = call.input(0), call.shape()
    assert texts
    longest = opaque("longest", call.node, *shape)
    return Effect([(*shape, longest)], unary(call).links, contents=[Tokens(texts, call.get("pad_value"))])


@rule("TfIdfVectorizer")
def tf_idf(call: Call) -> Effect:
    shape, tokens = (_rows(call), int(np.max(call.get("ngram_indexes"))) + 1), call.content(0)
    if isinstance(tokens, Tokens) and tokens.filler not in call.get("pool_strings", ()):
        # The filler is in no n-gram, so how much of it a row has does not matter.
        call.account_for(0)
        return Effect([shape], [(tokens.texts, [0])])
    return Effect([shape], [(call.input(0), _SAMPLES)])
