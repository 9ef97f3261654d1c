"""skl2onnx's default exports give ONNX Runtime's answers, in its forms."""

import numpy as np
import pytest
from classical_models import check
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import (
    calibration,
    cluster,
    compose,
    datasets,
    decomposition,
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    mixture,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
)
from sklearn.pipeline import make_pipeline

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = datasets.make_classification(400, 8, n_informative=5, n_classes=3, random_state=0)
X = X.astype(np.float32)
NAMES = np.array(["setosa", "versicolor", "virginica"])
TRAIN, TEST = slice(0, 250), slice(250, None)

CLASSIFIERS = {
    "forest": lambda: ensemble.RandomForestClassifier(20),
    "boosted": lambda: ensemble.GradientBoostingClassifier(n_estimators=20),
    "mlp": lambda: neural_network.MLPClassifier(max_iter=20),
    "ada-boost": lambda: ensemble.AdaBoostClassifier(n_estimators=5),
    "logistic": lambda: make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    "svm": svm.SVC,
    "svm-probabilities": lambda: svm.SVC(probability=True),
    "calibrated": lambda: calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    "neighbours": neighbors.KNeighborsClassifier,
    "naive-bayes": naive_bayes.GaussianNB,
}
OTHERS = {
    "forest": lambda: ensemble.RandomForestRegressor(10),
    "boosted": lambda: ensemble.GradientBoostingRegressor(n_estimators=20),
    "mlp": lambda: neural_network.MLPRegressor(max_iter=20),
    "svm": svm.SVR,
    "one-class": svm.OneClassSVM,
    "neighbours": neighbors.KNeighborsRegressor,
    "k-means": lambda: cluster.KMeans(4),
    "mixture": lambda: mixture.GaussianMixture(2, covariance_type="diag"),
    "pca": lambda: make_pipeline(preprocessing.RobustScaler(), decomposition.PCA(3)),
    "bins": lambda: preprocessing.KBinsDiscretizer(encode="onehot-dense"),
}


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)  # noqa: NPY002, as scikit-learn draws from it


@pytest.mark.parametrize("labels", [NAMES[Y], Y % 2], ids=["three-names", "two-numbers"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier(name, labels):
    model = to_onnx(CLASSIFIERS[name]().fit(X[TRAIN], labels[TRAIN]), X[:1])
    check(model, {"X": X[TEST]}, ["cpu"], 1e-4)


@pytest.mark.parametrize("name", OTHERS)
def test_a_regressor_or_a_transform(name):
    check(to_onnx(OTHERS[name]().fit(X[TRAIN], X[TRAIN, 0] * Y[TRAIN]), X[:1]), {"X": X[TEST]}, ["cpu"], 1e-4)


def test_a_table_with_categories_and_gaps():
    table = np.empty((len(X), 4), object)
    table[:, 0], table[:, 1] = np.where(Y == 1, np.nan, X[:, 0]), X[:, 1]
    table[:, 2], table[:, 3] = NAMES[(X[:, 2] > 0) + Y % 2], np.where(X[:, 3] > 0, "north", "süd")
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.MinMaxScaler()), [0, 1]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [2, 3]),
        (preprocessing.OrdinalEncoder(), [3]),
    )
    pipeline = make_pipeline(columns, ensemble.ExtraTreesClassifier(10)).fit(table[TRAIN], NAMES[Y[TRAIN]])
    kinds = [FloatTensorType, FloatTensorType, StringTensorType, StringTensorType]
    model = to_onnx(pipeline, initial_types=[(f"c{i}", kind([None, 1])) for i, kind in enumerate(kinds)])
    table[-1, 2] = "never seen"
    check(model, {f"c{i}": table[TEST, i : i + 1].astype("f" if i < 2 else object) for i in range(4)}, ["cpu"])


def test_texts():
    words = np.array(["The", "parcel", "never", "came", "on", "time,", "a", "fine", "REFUND!"])
    texts = np.array([" ".join(np.random.default_rng(i).choice(words, 3 + i % 40)) for i in range(len(X))], object)
    vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2))
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(texts[TRAIN], Y[TRAIN])
    options = {id(vectorizer): {"locale": "C.UTF-8"}}  # ONNX Runtime needs the locale to be installed
    model = to_onnx(pipeline, initial_types=[("text", StringTensorType([None]))], options=options)
    for rows in (slice(250, 251), TEST, slice(0, 150)):
        check(model, {"text": texts[rows]}, ["cpu"])


def test_dicts():
    rows = [{name: float(value) for name, value in zip("abc", row, strict=False) if value > -1} for row in X]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge()).fit(rows, Y)
    model = to_onnx(pipeline, initial_types=[("row", DictionaryType(StringTensorType([1]), FloatTensorType([1])))])
    check(model, {"row": rows[0] | {"unknown": 1.0}}, ["cpu"])
