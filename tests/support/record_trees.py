"""Records tests/cases/trees/models.tar.gz: small models trained on seeded data, and what their libraries predict.

Run it from the repository's root, with a Python that has xgboost and lightgbm.
"""

import tarfile
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import xgboost

ARCHIVE = Path("tests/cases/trees/models.tar.gz")
NAMES = ["age", "städte", "kind", "debt"]
rng = np.random.default_rng(0)
X = np.float32(np.c_[rng.normal(size=(300, 2)).round(1), rng.integers(0, 40, 300), rng.integers(-1, 2, 300) / 3])
REAL = X[:, 0] + X[:, 1] * X[:, 3] + (X[:, 2] % 3 == 0) * 2 + (X[:, 3] == 0)
X[:, 1:3][rng.random((300, 2)) < 0.1] = np.nan
TARGETS = {"real": REAL, "flag": REAL > 1, "count": REAL.clip(0).round() + 1, "class": REAL.clip(0, 2).round()}
TARGETS["pair"] = np.c_[REAL, -(REAL**2)]
XGBOOST = {
    "real": "reg:squarederror reg:pseudohubererror reg:absoluteerror reg:quantileerror",
    "flag": "reg:logistic binary:logistic binary:logitraw binary:hinge rank:pairwise",
    "count": "reg:squaredlogerror count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "class": "multi:softmax multi:softprob",
}
LIGHTGBM = {
    "real": "regression regression_l1 huber fair quantile mape",
    "flag": "binary cross_entropy cross_entropy_lambda lambdarank rank_xendcg",
    "count": "poisson gamma tweedie",
    "class": "multiclass multiclassova",
}


def awkward_rows():
    """Every threshold is a value of the data or half way between two. These lie on them and one step to each side."""
    rows = np.concatenate([X[:20], (X[:20] + X[20:40]) / 2])
    rows = np.concatenate([rows, np.nextafter(rows, np.float32(99)), np.nextafter(rows, np.float32(-99))])
    odd = [np.nan, 0.0, -0.0, 1e-36, 1e-35, -1e-35, 2e-35, -2e-35, -0.5, -1, 2.9, 41, 2**24, 3e38, -3e38]
    return np.concatenate([rows, np.tile(odd, (4, 1)).T, rng.choice(odd, (20, 4))], dtype=np.float32)


def record(folder, predict):
    rows = awkward_rows()
    np.savez(folder / "io.npz", **{"in:features": rows, "out:prediction": np.float32(predict(rows)).reshape(155, -1)})


def train_xgboost(folder, target, rounds=3, suffix="json", kinds="qqcq", **settings):
    columns = {"feature_names": NAMES, "feature_types": list(kinds), "enable_categorical": True}
    y = TARGETS[target]
    bounds = {"label_lower_bound": y, "label_upper_bound": y} if target == "count" else {}
    settings = {
        "max_depth": 3,
        "verbosity": 0,
        "quantile_alpha": [0.2, 0.8],
        "num_class": 3 * (target == "class"),
    } | settings
    folder.mkdir()
    file = folder / f"model.{suffix}"
    xgboost.train(settings, xgboost.DMatrix(X, y, **columns, **bounds), rounds).save_model(file)
    record(folder, lambda rows: xgboost.Booster(model_file=file).predict(xgboost.DMatrix(rows, **columns)))


def train_lightgbm(folder, target, rounds=3, **settings):
    data = lightgbm.Dataset(X, TARGETS[target], feature_name=NAMES, categorical_feature=[2], group=[30] * 10)
    usual = {"num_leaves": 7, "verbose": -1, "min_data_per_group": 3, "cat_smooth": 1, "sigmoid": 0.7}
    folder.mkdir()
    file = folder / "model.txt"
    lightgbm.train(usual | {"num_class": 3 if target == "class" else 1} | settings, data, rounds).save_model(file)
    record(folder, lightgbm.Booster(model_file=file).predict)


def main(root):
    for library, train, objectives in ("xgboost", train_xgboost, XGBOOST), ("lightgbm", train_lightgbm, LIGHTGBM):
        for target, names in objectives.items():
            for name in names.split():
                train(root / f"{library}_{name.replace(':', '_')}", target, objective=name)
    train_xgboost(root / "xgboost_ubj", "flag", 11, "ubj", objective="binary:logistic")
    train_xgboost(root / "xgboost_dart", "real", booster="dart", rate_drop=0.5)
    train_xgboost(root / "xgboost_forest", "class", 2, objective="multi:softprob", num_parallel_tree=2, subsample=0.5)
    train_xgboost(root / "xgboost_targets", "pair")
    train_xgboost(root / "xgboost_leaf_vectors", "pair", 3, "ubj", "qqqq", multi_strategy="multi_output_tree")
    train_xgboost(root / "xgboost_no_trees", "real", 0)
    train_lightgbm(root / "lightgbm_sqrt", "real", reg_sqrt=True)
    train_lightgbm(root / "lightgbm_zero_missing", "real", 9, zero_as_missing=True)
    train_lightgbm(root / "lightgbm_no_missing", "real", 9, use_missing=False)
    train_lightgbm(root / "lightgbm_stump", "real", min_gain_to_split=1e9)
    train_lightgbm(root / "lightgbm_custom", "real", objective=lambda y, data: (y - data.get_label(), np.ones(300)))
    forest = {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}
    train_lightgbm(root / "lightgbm_forest", "class", objective="multiclass", **forest)
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVE, "w:gz") as archive:
        for folder in sorted(root.iterdir()):
            archive.add(folder, folder.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
