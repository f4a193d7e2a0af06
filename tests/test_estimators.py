import pickle
import tempfile
import threading

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest
from distributed import Client, default_client
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.estimator_checks import parametrize_with_checks

import bigtx
from bigtx import CLOPE, Cleanser, KAttractors, UtilityClustering
from tests.datasets import convert_to_long_frame, generate_planted_baskets

BASKETS, TRUE_LABELS = generate_planted_baskets(240)
NOISY_BASKETS = [[*basket, f"unique{row}"] for row, basket in enumerate(BASKETS)]
DESCENDING_IDS = [f"r{number}" for number in range(240, 0, -1)]
LONG_FRAME = convert_to_long_frame(BASKETS)
BOOLEAN_FRAME = pd.DataFrame([dict.fromkeys(basket, True) for basket in BASKETS]).notna()
COUNT_FRAME = pd.crosstab(
    *(pd.concat([LONG_FRAME, LONG_FRAME[::7]], ignore_index=True)[column] for column in LONG_FRAME)
)
CATEGORICAL_FRAME = pd.DataFrame(
    {"a": TRUE_LABELS % 2, "b": TRUE_LABELS // 2, "c": np.array([0, 1, 1, 2])[TRUE_LABELS]}
)


def assert_recovers_groups(labels):
    assert adjusted_rand_score(TRUE_LABELS, labels) == 1


INPUT_FACTORIES = {
    "lists": lambda: BASKETS,
    "generator of sets": lambda: map(set, BASKETS),
    "sparse": lambda: MultiLabelBinarizer(sparse_output=True).fit_transform(BASKETS),
    "dense": lambda: MultiLabelBinarizer().fit_transform(BASKETS),
    "booleans": lambda: pd.DataFrame(MultiLabelBinarizer().fit_transform(BASKETS).astype(bool)),
    "series": lambda: pd.Series(BASKETS, index=range(240, 0, -1)),
    "arrow": lambda: pa.table({"things": BASKETS}),
    "dask lists": lambda: dd.from_pandas(pd.DataFrame({"things": BASKETS}), 12),
    "dask arrays": lambda: dd.from_pandas(pd.DataFrame({"things": list(map(np.array, BASKETS))}), 3),
}


@pytest.mark.parametrize("input_type", INPUT_FACTORIES)
def test_labels_are_in_row_order(input_type):
    create_input = INPUT_FACTORIES[input_type]
    estimator = CLOPE(repulsion=1.5).fit(create_input())
    assert_recovers_groups(estimator.labels_)
    assert estimator.summary_["items"] == 48
    assert_array_equal(estimator.predict(create_input()), estimator.labels_)


ONE_HOT_FACTORIES = {
    "0 and 1": lambda: BOOLEAN_FRAME.astype(int),
    "true and null": lambda: BOOLEAN_FRAME.where(BOOLEAN_FRAME),
    "crosstab": lambda: COUNT_FRAME,
    "crosstab with its index": lambda: COUNT_FRAME.reset_index(),
    "pivot": lambda: COUNT_FRAME.where(COUNT_FRAME > 0),
    "polars": lambda: pl.from_pandas(COUNT_FRAME),
    "array of counts": lambda: COUNT_FRAME.values,
    "sparse booleans": lambda: BOOLEAN_FRAME.astype(pd.SparseDtype(bool, False)),
    "sparse with ids": lambda: BOOLEAN_FRAME.astype(pd.SparseDtype(bool, False)).assign(name=DESCENDING_IDS),
    "with ids": lambda: BOOLEAN_FRAME.assign(order_id=range(240, 0, -1)),
    "dask": lambda: dd.from_pandas(BOOLEAN_FRAME.astype(int), 3),
    "dask with ids": lambda: dd.from_pandas(BOOLEAN_FRAME.assign(id=DESCENDING_IDS), 3),
    "lists with ids": lambda: pd.DataFrame({"id": DESCENDING_IDS, "things": BASKETS}),
    "dask lists with ids": lambda: dd.from_pandas(pd.DataFrame({"id": DESCENDING_IDS, "things": BASKETS}), 3),
    "dask lists after an empty partition": lambda: dd.from_pandas(pd.DataFrame({"things": BASKETS * 2}), 4).loc[
        lambda frame: frame.index.to_series() >= 240
    ],
}


@pytest.mark.parametrize("input_type", ONE_HOT_FACTORIES)
def test_zeros_nulls_and_ids_are_not_items(input_type):
    create_input = ONE_HOT_FACTORIES[input_type]
    estimator = CLOPE(repulsion=1.5).fit(create_input())
    assert_recovers_groups(estimator.labels_)
    assert estimator.summary_["entries"] == 5 * 240
    assert_array_equal(estimator.predict(create_input()), estimator.labels_)
    if input_type != "array of counts":  # which has no item names
        assert_array_equal(estimator.predict(BASKETS), estimator.labels_)


def test_labels_of_long_frame_and_store_are_sorted_by_id(tmp_path):
    estimator = CLOPE(id="user", item="page", consolidate=True).fit(LONG_FRAME.sample(frac=1, random_state=0))
    assert_recovers_groups(estimator.labels_)
    assert estimator.ids_[10].as_py() == "10"
    LONG_FRAME.to_csv(tmp_path / "in.csv", index=False)
    bigtx.ingest(tmp_path / "in.csv", tmp_path / "store", id="user", item="page")
    assert_array_equal(CLOPE(consolidate=True).fit_predict(tmp_path / "store"), estimator.labels_)


def test_long_frame_requires_column_options():
    with pytest.raises(bigtx.InputError, match=r"(?s)'user' +'page'.*id='COL', item='COL'"):
        CLOPE().fit(LONG_FRAME)


def test_table_of_mixed_types():
    mixed_column = [f"x{label}" if label else 0 for label in TRUE_LABELS]
    frame = pd.DataFrame({"a": TRUE_LABELS, "b": mixed_column, "c": TRUE_LABELS > 1})
    assert_recovers_groups(CLOPE(repulsion=3).fit_predict(frame))


@pytest.mark.parametrize("data", [[], ["a b", "c"], [[], []], 5])
def test_fit_rejects_data_without_transactions(data):
    with pytest.raises(bigtx.InputError):
        CLOPE().fit(data)


@pytest.mark.parametrize(
    ("options", "training_data", "equivalent_inputs"),
    [
        (
            {},
            BOOLEAN_FRAME,
            [
                BOOLEAN_FRAME.values,
                BOOLEAN_FRAME.astype(int),
                BOOLEAN_FRAME.iloc[:, ::-1],
                BOOLEAN_FRAME.values.tolist(),
                BASKETS,
                csr_array(BOOLEAN_FRAME),
            ],
        ),
        ({}, BOOLEAN_FRAME.values, [BOOLEAN_FRAME, csr_array(BOOLEAN_FRAME)]),
        (
            {"repulsion": 3},
            CATEGORICAL_FRAME,
            [CATEGORICAL_FRAME.values, CATEGORICAL_FRAME.values.tolist(), pl.from_pandas(CATEGORICAL_FRAME)],
        ),
        (
            {"id": "user", "item": "page"},
            LONG_FRAME,
            [
                BASKETS,
                LONG_FRAME.values,
                LONG_FRAME.groupby("user").page.unique(),
                pl.Series(BASKETS),
                dd.from_pandas(LONG_FRAME, 2),
            ],
        ),
        ({}, LONG_FRAME.groupby("user").page.unique(), [BASKETS, np.array(BASKETS), BOOLEAN_FRAME]),
        ({}, pl.Series(BASKETS), [BASKETS]),
    ],
)
def test_predict_uses_schema_of_fit(options, training_data, equivalent_inputs):
    estimator = CLOPE(**options).fit(training_data)
    assert_recovers_groups(estimator.labels_)
    for data in equivalent_inputs:
        assert_array_equal(estimator.predict(data), estimator.labels_)


@pytest.mark.parametrize("data", [BOOLEAN_FRAME, BOOLEAN_FRAME.values, csr_array(BOOLEAN_FRAME), CATEGORICAL_FRAME])
def test_predict_rejects_wrong_column_count(data):
    estimator = CLOPE().fit(data)
    with pytest.raises(bigtx.InputError, match="2 features, but"):
        estimator.predict(np.ones((3, 2), bool))


def test_numeric_columns_keep_their_bins_in_predict():
    points, true_labels = make_blobs(300, 6, centers=2, random_state=0)
    frame = pd.DataFrame(points)
    estimator = CLOPE(max_clusters=2).fit(frame)
    assert estimator.summary_["items"] == 30
    assert adjusted_rand_score(true_labels, estimator.labels_) > 0.9
    assert_array_equal(estimator.predict(frame[:3]), estimator.labels_[:3])


FILTERED_FRAME = BOOLEAN_FRAME.assign(name=DESCENDING_IDS, kind=["in", "in", "out"] * 80)


def test_filtered_rows_keep_their_position():
    estimator = CLOPE(id="name", where="kind=in", repulsion=1.5).fit(FILTERED_FRAME)
    assert estimator.ids_.to_pylist() == DESCENDING_IDS
    assert_array_equal(estimator.labels_ == -1, FILTERED_FRAME.kind == "out")
    assert adjusted_rand_score(TRUE_LABELS[::3], estimator.labels_[::3]) == 1
    assert_array_equal(estimator.predict(FILTERED_FRAME), estimator.labels_)


def test_filter_requires_ids():
    with pytest.raises(bigtx.InputError, match="80 rows of the data are left out"):
        CLOPE(where="kind=in").fit(FILTERED_FRAME.drop(columns="name"))


@pytest.mark.parametrize(
    ("options", "message"), [({}, r"(?s)is not clear.*layout='onehot'"), ({"layout": "onehot"}, "drop='kind'")]
)
def test_one_hot_frame_with_text_columns_is_rejected(options, message):
    with pytest.raises(bigtx.InputError, match=message):
        CLOPE(**options).fit(FILTERED_FRAME)


@pytest.mark.parametrize(
    ("options", "method"), [({}, "consolidation"), ({"repulsion": 2}, "clope"), ({"consolidate": False}, "clope")]
)
def test_clope_consolidates_unless_only_repulsion_is_given(options, method):
    assert CLOPE(**options).fit(BASKETS).summary_["method"] == method


def test_max_clusters_implies_consolidation():
    assert CLOPE(max_clusters=2, repulsion=2).fit(BASKETS).n_clusters_ == 2


def test_utility_clustering_groups_by_utility():
    transactions = [{"tv": 500, "milk": 1}, {"tv": 400, "tea": 2}, {"milk": 1, "wine": 90.5}, {"tea": 1, "wine": 70}]
    estimator = UtilityClustering(min_affinity=0.5, phi=900).fit(transactions)
    assert estimator.labels_.tolist() == [0, 0, 1, 1]
    assert estimator.clusters_["utility"].to_pylist() == [903, 162.5]
    assert estimator.itemsets_["items"].to_pylist() == [["tv"]]
    assert estimator.predict([{"wine": 5}, {"wine": 1, "unseen": 9}]).tolist() == [1, -1]


@pytest.mark.parametrize("id_column", [{}, {"id": list("dcba")}])
def test_frame_values_are_utilities(id_column):
    frame = pd.DataFrame({"tv": [500, 400, 0, 0], "milk": [1, 0, 1, 0], "wine": [0, 0, 90.5, 70], **id_column})
    estimator = UtilityClustering(min_affinity=0.5).fit(frame)
    assert adjusted_rand_score([0, 0, 1, 1], estimator.labels_) == 1
    assert estimator.summary_["total_utility"] == 1062.5
    assert_array_equal(estimator.predict(frame), estimator.labels_)


def test_k_attractors_recovers_blobs():
    points, true_labels = make_blobs(400, 5, centers=3, random_state=0)
    estimator = KAttractors(clusters=3).fit(points)
    assert adjusted_rand_score(true_labels, estimator.labels_) > 0.98
    assert estimator.predict(estimator.cluster_centers_).tolist() == [0, 1, 2]
    assert_array_equal(KAttractors(clusters=3).fit_predict(da.from_array(points, (150, 2))), estimator.labels_)


def test_k_attractors_keeps_row_order_with_ids():
    points, true_labels = make_blobs(240, 3, centers=3, random_state=1)
    labels = KAttractors(clusters=3, id="id").fit_predict(pd.DataFrame(points).assign(id=DESCENDING_IDS))
    assert adjusted_rand_score(true_labels, labels) > 0.98


def test_cleanser_drops_rare_items():
    assert list(map(set, Cleanser().fit_transform(NOISY_BASKETS))) == list(map(set, BASKETS))
    matrix = MultiLabelBinarizer(sparse_output=True).fit_transform(NOISY_BASKETS)
    assert Cleanser().fit_transform(matrix).nnz == 5 * 240


@pytest.mark.parametrize("input_name", ["in.parquet", "store"])
def test_cleanser_transforms_files_and_stores(input_name, tmp_path):
    pd.DataFrame({"items": NOISY_BASKETS}).to_parquet(tmp_path / "in.parquet")
    bigtx.ingest(tmp_path / "in.parquet", tmp_path / "store")
    table = Cleanser().fit(NOISY_BASKETS).transform(tmp_path / input_name)
    assert list(map(set, table["items"].to_pylist())) == list(map(set, BASKETS))


@pytest.mark.parametrize("options", [{}, {"lowercase": True}, {"lowercase": True, "split_items": "|"}])
def test_cleanser_normalizes_column_names_of_sparse_matrix(options):
    matrix = np.array([[1, 0, 0], [0, 1, 0]] * 5 + [[0, 0, 1]])
    frame = pd.DataFrame(matrix.astype(bool), columns=["Tea|Green", " MILK ", "Typo"])
    cleanser = Cleanser(min_count=2, **options).fit(frame)
    assert_array_equal(cleanser.transform(csr_array(matrix)).toarray(), matrix * [1, 1, 0])


@pytest.mark.parametrize(
    ("estimator", "data", "method_name"),
    [
        (CLOPE(repulsion=1.5), BASKETS, "predict"),
        (CLOPE(repulsion=1.5), BASKETS, "predict_proba"),
        (CLOPE(clusters=2), BASKETS, "predict_proba"),
        (UtilityClustering(clusters=2), BASKETS, "predict"),
        (KAttractors(clusters=2), [[1, 2], [1, 3], [9, 9], [8, 9]], "predict"),
        (Cleanser(), BASKETS, "transform"),
    ],
)
def test_empty_batch_gives_empty_output(estimator, data, method_name):
    assert len(getattr(estimator.fit(data), method_name)([])) == 0


def test_fit_leaks_no_resources(tmp_path, monkeypatch):
    CLOPE(repulsion=2).fit(BASKETS)  # starts the libraries' own thread pools
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    process = psutil.Process()
    children = process.children()
    thread_count = threading.active_count()
    socket_count = len(process.net_connections())
    assert CLOPE(repulsion=2.6).fit([["a", "b"], [], ["a", "b"], [1, "c"]]).labels_.tolist() == [0, -1, 0, 1]
    assert list(tmp_path.iterdir()) == []
    assert process.children() == children
    assert threading.active_count() <= thread_count + 1
    assert len(process.net_connections()) <= socket_count
    with pytest.raises(ValueError, match="No clients"):
        default_client()


def test_fit_uses_active_client(cluster):
    with Client(cluster.address) as client:
        initial_task_count = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        assert CLOPE(repulsion=1.5).fit(BASKETS).n_clusters_ == 4
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > initial_task_count


def test_pipeline_supports_clone_and_pickle():
    pipeline = clone(make_pipeline(Cleanser(), CLOPE()).set_params(clope__repulsion=1.5))
    with pytest.raises(NotFittedError):
        pipeline.predict(NOISY_BASKETS)
    labels = pipeline.fit_predict(NOISY_BASKETS)
    assert_recovers_groups(labels)
    assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(NOISY_BASKETS), labels)
    assert_array_equal(pipeline.fit_predict(pd.Series(NOISY_BASKETS)), labels)


def test_probabilities_are_features_for_classifier():
    pipeline = make_pipeline(Cleanser(), CLOPE(), LogisticRegression()).set_output(transform="pandas")
    assert pipeline.fit(BASKETS[:160], TRUE_LABELS[:160]).score(BASKETS[160:], TRUE_LABELS[160:]) == 1
    assert list(pipeline[:-1].transform(BASKETS).columns) == ["clope0", "clope1", "clope2", "clope3"]


def test_grid_search_selects_true_cluster_count():
    search = GridSearchCV(CLOPE(), {"max_clusters": [1, 2, 4]}, cv=2).fit(BASKETS)
    assert search.best_params_ == {"max_clusters": 4}
    assert 1.5 < search.best_score_ < 2.1


class SubclassWithInit(CLOPE):
    def __init__(self, tag="default", max_clusters=None):
        super().__init__(max_clusters=max_clusters)
        self.tag = tag


class SubclassWithoutInit(CLOPE):
    pass


@pytest.mark.parametrize("estimator", [SubclassWithInit("x", 2), SubclassWithoutInit(max_clusters=2)], ids=type)
def test_subclass_can_be_cloned_and_fitted(estimator):
    assert clone(estimator).fit(BASKETS).n_clusters_ == 2


def test_subclass_has_its_own_parameters():
    assert SubclassWithInit().get_params() == {"tag": "default", "max_clusters": None}


BLOB_CHECKS = {"check_clustering": "its blobs of real numbers are not transactions"}
CLASSIFIER_CHECKS = dict.fromkeys(
    ["check_estimator_sparse_array", "check_estimator_sparse_matrix"],
    "it assumes that an estimator with predict_proba is a classifier",
)
NUMERIC_OUTPUT_CHECKS = dict.fromkeys(
    [
        "check_estimators_pickle",
        "check_fit_idempotent",
        "check_methods_sample_order_invariance",
        "check_methods_subset_invariance",
        "check_pipeline_consistency",
        "check_transformer_data_not_an_array",
        "check_transformer_general",
    ],
    "it subtracts outputs, which here are lists of strings",
)
EXPECTED_FAILED_CHECKS = {
    CLOPE: CLASSIFIER_CHECKS | BLOB_CHECKS,
    Cleanser: NUMERIC_OUTPUT_CHECKS,
    UtilityClustering: BLOB_CHECKS | {"check_dtype_object": "a value of any type is an item"},
    KAttractors: {},
}


@parametrize_with_checks(
    [CLOPE(), Cleanser(min_count=1), UtilityClustering(), KAttractors()],
    expected_failed_checks=lambda estimator: EXPECTED_FAILED_CHECKS[type(estimator)],
)
def test_scikit_learn_checks(estimator, check):
    """Two columns could be ids and items, so checks with such data need an explicit layout."""
    try:
        check(clone(estimator))
    except bigtx.InputError as error:
        assert "is not clear" in str(error)
        check(clone(estimator).set_params(layout="table"))
