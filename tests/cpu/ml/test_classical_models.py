"""ai.onnx.ml: pipelines from scikit-learn, and the corners that its exporter does not reach."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, feature_extraction, feature_selection, impute, linear_model, preprocessing, svm
from sklearn.pipeline import make_pipeline

import tolva
from tests.support import assert_close, check_model, check_node, node_model, random, run_node, run_oracle

ML = {"domain": "ai.onnx.ml", "opset": 3}
X = random(300, 11)
TARGET = X[:, 0] * X[:, 1] + X[:, 2]
FRESH = random(150, 11)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def classes(count):
    return np.digitize(TARGET, np.quantile(TARGET, np.arange(1, count) / count))


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    "classifier",
    [
        ensemble.RandomForestClassifier(11, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
        linear_model.LogisticRegression(),
        linear_model.SGDClassifier(loss="log_loss", random_state=0),
        svm.SVC(),
        svm.SVC(kernel="poly", coef0=1, probability=True, random_state=0),
        svm.SVC(kernel="sigmoid"),
    ],
    ids=repr,
)
def test_classifiers(classifier, count):
    pipeline = make_pipeline(preprocessing.StandardScaler(), classifier).fit(X, classes(count))
    options = {id(classifier): {"zipmap": False}}
    check_model(to_onnx(pipeline, X, options=options), {"X": FRESH})


@pytest.mark.parametrize(
    "regressor",
    [
        ensemble.ExtraTreesRegressor(7, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=9, random_state=0),
        linear_model.Ridge(),
        svm.SVR(),
        svm.OneClassSVM(),
    ],
    ids=repr,
)
def test_regressors_after_preprocessing(regressor):
    steps = [impute.SimpleImputer(), feature_selection.SelectKBest(feature_selection.f_regression, k=9)]
    pipeline = make_pipeline(*steps, preprocessing.Normalizer(), regressor).fit(X, TARGET)
    check_model(to_onnx(pipeline, X), {"X": np.where(FRESH > 1.5, np.nan, FRESH)}, tolerance=1e-4)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX"])
def test_linear_regression_of_many_targets(transform):
    weights = {"coefficients": random(19 * 11).tolist(), "intercepts": random(19).tolist(), "targets": 19}
    check_node("LinearRegressor", [random(3001, 11)], post_transform=transform, **weights, **ML)


def test_a_text_pipeline_gives_named_probabilities():
    documents = np.array(["The cat sat", "a dog barks", "cats and DOGS", "the dog sat down"], object)
    vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2))
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(
        documents, ["cat", "dog", "both", "dog"]
    )
    labels, maps = tolva.Model(to_onnx(pipeline, initial_types=[("X", StringTensorType([None]))]))(documents)
    assert labels.tolist() == pipeline.predict(documents).tolist()
    assert [list(row) for row in maps] == [["both", "cat", "dog"]] * 4
    assert_close(np.float64([list(row.values()) for row in maps]), pipeline.predict_proba(documents))


def test_a_dictionary_becomes_a_row():
    vectorizer = feature_extraction.DictVectorizer().fit([{"a": 1.0, "b": 2.0, "c": 3.0}])
    types = [("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    model = tolva.Model(to_onnx(vectorizer, initial_types=types))
    assert model.run({"X": {"c": 5.0, "other": 1.0, "a": 4.0}})[0].tolist() == [[4, 0, 5]]


@pytest.mark.parametrize(
    ("form", "to"), [("DENSE", "TO_FLOAT"), ("SPARSE", "TO_INT64"), ("DENSE", "TO_STRING")]
)
def test_a_map_is_cast_in_the_order_of_its_keys(form, to):
    model, _ = node_model("CastMap", [np.float32(0)], map_form=form, cast_to=to, max_map=5, **ML)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, [])))
    feed = {"x0": {3: 1.5, 1: -2.0}}
    assert_close(tolva.Model(model).run(feed)[0], run_oracle(model, feed)[0])


def test_encoders():
    words = np.array([["b", "x"], ["a", ""]], object)
    check_node("OneHotEncoder", [words], cats_strings=["a", "b", ""], **ML)
    check_node("OneHotEncoder", [np.float32([2, 7, 1.5])], cats_int64s=[1, 2], **ML)
    check_node("LabelEncoder", [words], keys_strings=["a", "b"], values_floats=[0.5, 2.0], **ML)
    check_node(
        "LabelEncoder",
        [np.float32([np.nan, 0, 3])],
        keys_floats=[np.nan, 3.0],
        values_strings=["n", "t"],
        **ML | {"opset": 4},
    )
    check_node("CategoryMapper", [[5, 6]], cats_int64s=[5], cats_strings=["five"], **ML)
    for labels in (words, [1, 2, -1]):
        check_node("LabelEncoder", [labels], classes_strings=["a", "b"], domain="ai.onnx.ml", opset=1)
    check_node("FeatureVectorizer", [random(4, 3), random(4, 2)], inputdimensions=[2, 4], **ML)
    check_node("Binarizer", [X], threshold=0.3, **ML)
    check_node("Imputer", [[[0, 2], [3, 0]]], imputed_value_int64s=[7, 8], **ML)
    with pytest.raises(tolva.RunError, match="'x', which is no known category"):
        run_node("OneHotEncoder", [words], cats_strings=["a", "b"], zeros=0, **ML)


def stumps(**changes):
    """Two trees of one test each."""
    return {
        "nodes_treeids": [0, 0, 0, 1, 1, 1],
        "nodes_nodeids": [0, 1, 2] * 2,
        "nodes_featureids": [0, 0, 0, 1, 0, 0],
        "nodes_values": [1.0] * 6,
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * 2,
        "nodes_truenodeids": [1, 0, 0] * 2,
        "nodes_falsenodeids": [2, 0, 0] * 2,
        "target_treeids": [0, 0, 1, 1],
        "target_nodeids": [1, 2] * 2,
        "target_ids": [0, 0, 0, 1],
        "target_weights": [0.1, 0.2, 0.4, 0.3],
        "n_targets": 2,
        **ML,
        **changes,
    }


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_each_comparison_and_missing_values(mode):
    x = np.float32([[a, b] for a in (0, 1, 2, np.nan) for b in (0, 1, 2, np.nan)])
    modes = [f"BRANCH_{mode}", "LEAF", "LEAF"] * 2
    check_node(
        "TreeEnsembleRegressor",
        [x],
        **stumps(nodes_modes=modes, nodes_missing_value_tracks_true=[1] + [0] * 5),
    )


@pytest.mark.parametrize(
    ("aggregate", "transform"),
    [("AVERAGE", "SOFTMAX"), ("MIN", "LOGISTIC"), ("MAX", "SOFTMAX_ZERO"), ("SUM", "PROBIT")],
)
def test_aggregates_and_transforms(aggregate, transform):
    trees = stumps(aggregate_function=aggregate, post_transform=transform, base_values=[0.1, 0.0])
    check_node("TreeEnsembleRegressor", [FRESH], tolerance=1e-4, **trees)


def test_double_thresholds_keep_their_precision():
    trees = stumps(nodes_values=None, nodes_values_as_tensor=numpy_helper.from_array(np.full(6, 1 + 1e-12)))
    check_node(
        "TreeEnsembleRegressor", [np.array([[1, 1 + 1e-11]])], expected=[np.float32([[0.1, 0.3]])], **trees
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0] * 6}, "cycle"),
        ({"nodes_truenodeids": [9] * 6}, "no node 9"),
        ({"nodes_featureids": [11] * 6}, "reads 12 features"),
        ({"nodes_featureids": [-1] * 6}, "feature -1"),
        ({"nodes_values": [1.0]}, "'nodes_values' has 1 items"),
        ({"target_ids": [2] * 4}, "target 2"),
    ],
)
def test_broken_trees_are_refused(changes, message):
    with pytest.raises(tolva.Error, match=message):
        run_node("TreeEnsembleRegressor", [FRESH], **stumps(**changes))
