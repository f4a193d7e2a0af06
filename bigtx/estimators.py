"""scikit-learn estimators. Each `fit` runs a command into a temporary directory, and keeps its output in memory."""

import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar, Concatenate, Self, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bigtx import api
from bigtx.cluster.prediction import Predictor
from bigtx.io.frames import convert_to_frame, is_empty_batch, is_from_package, to_python_lists
from bigtx.io.lookup_tables import read_prices
from bigtx.io.schema import FrameShape, InputSchema
from bigtx.loading import Result, load
from bigtx.options.arguments import document_parameters, get_paths
from bigtx.options.base import OptionalPath, Options, option, parse_bool, parse_path
from bigtx.options.input import ReadOptions, TableOptions
from bigtx.options.methods import (
    AttractorOptions,
    CleanseOptions,
    ClopeOptions,
    ConsolidateOptions,
    SeedOptions,
    UtilityOptions,
)
from bigtx.options.output import ClusterOptions
from bigtx.results.export import convert_utilities_to_decimals
from bigtx.store.in_memory import make_dropped_rows_error, read_row_ids, read_transactions
from bigtx.store.manifest import open_manifest
from bigtx.store.store import get_entries, sort_id_indices
from bigtx.utils import filesystem
from bigtx.utils.arrays import TEXT, combine_chunks, filter_offsets, flatten_lists, make_list_array, to_numpy
from bigtx.utils.jit import Array
from bigtx.utils.parquet import read_parquet


class EstimatorOptions(ClusterOptions):
    scratch: OptionalPath = option(
        None, parse_path, "a directory that every worker can reach (default: the temporary one)"
    )


def declare_parameters[**P](
    options_type: Callable[P, Options],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Replace an empty `__init__` with one whose keywords are the fields of `options_type`.

    As scikit-learn requires, it stores the values without validating them.
    """
    keywords = inspect.signature(options_type).parameters.values()
    signature = inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *keywords])

    def __init__(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
        arguments = signature.bind(self, *args, **kwargs)
        arguments.apply_defaults()
        vars(self).update(arguments.kwargs)

    vars(__init__).update(__signature__=signature, options_type=options_type)
    return lambda _: __init__


class Estimator(BaseEstimator):  # type: ignore[misc]
    _options_type: ClassVar[type[Options]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Add the Parameters section to the docstring of a class that uses `declare_parameters`."""
        super().__init_subclass__(**kwargs)
        if options_type := getattr(vars(cls).get("__init__"), "options_type", None):
            cls._options_type = options_type
            cls.__doc__ = document_parameters(cls.__doc__, options_type)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    def _get_keywords(self, *groups: type[Options]) -> dict[str, Any]:
        """Validate all parameters, and return those that belong to `groups`."""
        values = self._options_type.from_attributes(self).to_dict()
        return {name: values[name] for group in groups for name in group.get_fields() if name in values}

    @contextmanager
    def _create_work_directory(self) -> Iterator[str]:
        parent = filesystem.make_absolute(EstimatorOptions.from_attributes(self).scratch or tempfile.gettempdir())
        directory = filesystem.make_directory(f"{parent}/bigtx-{filesystem.generate_token()}", private=True)
        try:
            yield directory
        finally:
            filesystem.remove_path(directory)

    def _set_feature_attributes(self, shape: FrameShape | None) -> None:
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        if shape and shape.width:
            self.n_features_in_ = shape.width
        if shape and shape.names:
            self.feature_names_in_ = np.array(shape.names, object)


class ItemTransformer(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[misc]
    """A transformer for which a value of any type can be an item."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags


class Clusterer(ClusterMixin, Estimator):  # type: ignore[misc]
    def _make_result(self, data: Any, output: str) -> None:
        """Run the estimator's command."""
        raise NotImplementedError

    def _set_method_attributes(self, result: Result, assignments: pa.Table) -> None:
        """Set the fitted attributes that are specific to the subclass."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster `X`: baskets, a frame, a matrix or a path. `y` is ignored.

        `labels_` is in row order if each row is a transaction, and otherwise in the order of the sorted `ids_`.
        """
        with self._create_work_directory() as directory:
            self._make_result(_prepare_input(X), f"{directory}/result")
            result = load(f"{directory}/result")
            self._predictor = Predictor.from_result(result.directory)
            assignments = self._align_assignments(result, X)
            self.labels_ = to_numpy(assignments["cluster"], np.int64)
            self.ids_ = assignments["id"]
            self.summary_ = result.summary
            self.clusters_ = result.clusters
            self.n_clusters_ = len(result.clusters)
            self._set_feature_attributes(self._predictor.saved.read_schema().frame)
            self._set_method_attributes(result, assignments)
        return self

    def predict(self, X: Any) -> Array:
        """Return each transaction's cluster, or -1. `X` is read as the data of `fit` was."""
        check_is_fitted(self)
        data = _prepare_input(X)
        if _is_in_memory(data):
            return self._predictor.predict(data)["cluster"].astype(np.int64)
        with self._create_work_directory() as directory:
            self._predictor.saved.write_files(f"{directory}/model")
            keywords = self._get_keywords(ClusterOptions) | ReadOptions.from_attributes(self).get_per_call_options()
            api.assign(f"{directory}/model", data, f"{directory}/result", **keywords)
            assignments = self._align_assignments(load(f"{directory}/result"), data)
        return to_numpy(assignments["cluster"], np.int64)

    def _align_assignments(self, result: Result, data: Any) -> pa.Table:
        """Return the assignments in the row order of `data` if each row is a transaction, or else sorted by id."""
        table = result.assignments.combine_chunks()
        schema = self._predictor.saved.read_schema()
        is_frame = not get_paths(data)
        if is_frame and not schema.inferred.keys:
            left_out = result.summary["left_out"]
            if dropped_row_count := left_out.get("rows_filtered", 0) + left_out.get("malformed_rows", 0):
                raise make_dropped_rows_error(dropped_row_count)
        elif is_frame and (ids := _extract_row_ids(data, schema)) is not None:
            table = table.take(pc.index_in(ids, table["id"])).set_column(0, "id", ids)
            return table.set_column(1, "cluster", table["cluster"].fill_null(-1))
        if is_frame and self._predictor.method.cells == "numbers":
            return table  # numeric rows are never grouped, so they are written in order
        return table.take(sort_id_indices(table["id"]))


class ClopeParameters(EstimatorOptions, ReadOptions, SeedOptions, ConsolidateOptions, ClopeOptions):
    consolidate: bool | None = option(
        None, parse_bool, "turn CLOPE's clusters into a readable set (default: yes, unless only a repulsion is given)"
    )

    @property
    def should_consolidate(self) -> bool:
        if self.consolidate is not None:
            return self.consolidate
        return self.repulsion == "auto" or bool(ConsolidateOptions.from_attributes(self).get_non_defaults())


class CLOPE(ClassNamePrefixFeaturesOutMixin, ItemTransformer, Clusterer):  # type: ignore[misc]
    """Clusters transactions with CLOPE, and then, unless only a repulsion is given, with a multinomial mixture.

    Attributes
    ----------
    labels_, ids_
        each transaction's cluster or -1, and its id
    n_clusters_, clusters_, summary_
        the number of clusters, their Arrow table, and the summary as a dict
    repulsion_, profit_
        CLOPE's repulsion, and the value of its objective

    Examples
    --------
    >>> CLOPE(max_clusters=2).fit_predict([["tea", "milk"], ["nails", "glue"], ["tea", "milk"], ["nails", "glue"]])
    """

    @declare_parameters(ClopeParameters)
    def __init__(self) -> None: ...

    @override
    def _make_result(self, data: Any, output: str) -> None:
        keywords = self._get_keywords(ClopeOptions, ConsolidateOptions, SeedOptions, ReadOptions, ClusterOptions)
        api.run(
            data,
            output,
            cleanse=False,
            consolidate=ClopeParameters.from_attributes(self).should_consolidate,
            **keywords,
        )

    @override
    def _set_method_attributes(self, result: Result, assignments: pa.Table) -> None:
        self.repulsion_ = self.summary_["repulsion"]
        self.profit_ = self.summary_["profit"]
        self._n_features_out = self.n_clusters_

    def predict_proba(self, X: Any) -> Array:
        """Return each transaction's probability for each cluster. Without consolidation it is 0 or 1.

        `X` must be in memory. A transaction that fits no cluster has a row of zeros.
        """
        check_is_fitted(self)
        return self._predictor.predict_proba(_prepare_input(X), self.n_clusters_)

    def transform(self, X: Any) -> Array:
        """Return `predict_proba(X)`, as features for the next step of a pipeline."""
        return self.predict_proba(X)

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        data = list(X) if isinstance(X, Iterator) else X  # it is read twice
        return self.fit(data).predict_proba(data)

    def score(self, X: Any, y: Any = None) -> float:
        """Hold out one item of each transaction, and return its mean log2 lift in the predicted cluster."""
        check_is_fitted(self)
        return self._predictor.score(_prepare_input(X))


class UtilityParameters(EstimatorOptions, ReadOptions, SeedOptions, UtilityOptions):
    pass


class UtilityClustering(Clusterer):
    """Clusters transactions by the distribution of their utility over items.

    Attributes
    ----------
    labels_, ids_, n_clusters_, clusters_, summary_
        as for `CLOPE`
    merges_, itemsets_
        the merge history and, with `phi`, each cluster's itemsets, as Arrow tables

    Examples
    --------
    >>> UtilityClustering(clusters=2).fit_predict([{"tv": 500, "milk": 1}, {"tv": 400}, {"wine": 70}])
    """

    @declare_parameters(UtilityParameters)
    def __init__(self) -> None: ...

    @override
    def _make_result(self, data: Any, output: str) -> None:
        api.utility(data, output, **self._get_keywords(UtilityOptions, SeedOptions, ReadOptions, ClusterOptions))

    @override
    def _set_method_attributes(self, result: Result, assignments: pa.Table) -> None:
        self.merges_ = result.table("merges")
        self.itemsets_ = result.table("itemsets") if UtilityOptions.from_attributes(self).phi else None


class AttractorParameters(EstimatorOptions, TableOptions, SeedOptions, AttractorOptions):
    pass


class KAttractors(Clusterer):
    """Clusters the rows of a numeric table with k-Attractors. Outliers get -1.

    Attributes
    ----------
    labels_, ids_, n_clusters_, clusters_, summary_
        as for `CLOPE`
    cluster_centers_, scores_
        the attractors in the table's own units, and each row's distance to the nearest one

    Examples
    --------
    >>> KAttractors(clusters=2).fit_predict([[1, 2], [1, 3], [9, 9], [8, 9]])
    """

    @declare_parameters(AttractorParameters)
    def __init__(self) -> None: ...

    @override
    def _make_result(self, data: Any, output: str) -> None:
        api.attractors(data, output, **self._get_keywords(AttractorOptions, SeedOptions, TableOptions, ClusterOptions))

    @override
    def _set_method_attributes(self, result: Result, assignments: pa.Table) -> None:
        feature_columns = result.table("attractors").columns[1:]
        self.cluster_centers_ = np.column_stack([to_numpy(column) for column in feature_columns])
        self.n_features_in_ = len(feature_columns)
        self.scores_ = to_numpy(assignments["score"])


class CleanserParameters(EstimatorOptions, ReadOptions, CleanseOptions):
    pass


class Cleanser(ItemTransformer, auto_wrap_output_keys=None):
    """Drops the rarest and the most frequent items.

    Attributes
    ----------
    items_, summary_
        the items that are kept, as an Arrow array, and the summary as a dict

    Examples
    --------
    >>> Cleanser().fit_transform([["tea", "milk"], ["tea", "milk", "typo"]])
    """

    @declare_parameters(CleanserParameters)
    def __init__(self) -> None: ...

    def fit(self, X: Any, y: Any = None) -> Self:
        """Count the items of `X`, and select those to keep. `y` is ignored."""
        with self._create_work_directory() as directory:
            keywords = self._get_keywords(CleanseOptions, ReadOptions, ClusterOptions)
            self.summary_ = api.cleanse(_prepare_input(X), f"{directory}/store", **keywords)
            manifest = open_manifest(f"{directory}/store")
            assert manifest is not None
            store = manifest.data
            dictionary = pa.concat_tables(store.read_bucket(bucket, "item") for bucket in store.buckets)
        self.items_ = combine_chunks(dictionary["item"])
        self._schema = manifest.reading
        self._set_feature_attributes(self._schema.frame)
        return self

    def transform(self, X: Any) -> Any:
        """Return `X` with only the items in `items_`.

        A sparse matrix stays one. Lists give lists of strings, and anything else an Arrow table with a list column,
        which `set_output` turns into a frame.
        """
        check_is_fitted(self)
        if sparse.issparse(X):
            matrix = X.tocsr(copy=True)
            matrix.data *= self._get_column_mask(X.shape[1])[matrix.indices]
            matrix.eliminate_zeros()
            return matrix
        data = _prepare_input(X)
        table = self._filter_items(self._read_in_memory(data) if _is_in_memory(data) else self._read_by_export(data))
        container = getattr(self, "_sklearn_output_config", {}).get("transform") or get_config()["transform_output"]
        if container == "pandas":
            return table.to_pandas()
        if container != "default":
            return import_module(container).from_arrow(table)
        if isinstance(data, list | tuple) and not get_paths(data) and "utilities" not in table.column_names:
            return to_python_lists(table["items"])
        return table

    def set_output(self, *, transform: str | None = None) -> Self:
        """Have `transform` return a "pandas" or a "polars" frame, with a list column, for data that is not sparse."""
        self._sklearn_output_config = {"transform": transform} if transform else {}  # `clone` copies this attribute
        return self

    def _filter_items(self, table: pa.Table) -> pa.Table:
        offsets, items = flatten_lists(table["items"])
        is_kept = to_numpy(pc.is_in(items, self.items_))
        kept_offsets = filter_offsets(offsets, is_kept)
        for index, name in enumerate(table.column_names):
            if name in ("items", "utilities"):
                _, values = flatten_lists(table[name])
                table = table.set_column(index, name, make_list_array(kept_offsets, values.filter(is_kept)))
        return table

    def _get_column_mask(self, column_count: int) -> Array:
        """Mark the matrix columns that hold a kept item. Reading an identity matrix gives each column's items."""
        frame = convert_to_frame(
            sparse.eye_array(column_count, format="csr"), "items", self._schema.get_expected_shape()
        )
        schema = self._schema.apply_frame_shape(frame.shape, later=True)
        schema = replace(schema, options=replace(schema.options, prices=None))
        grouped, _ = read_transactions(frame.table, schema, prices=None)
        offsets, codes = get_entries(grouped.transactions)
        is_kept = to_numpy(pc.is_in(combine_chunks(grouped.dictionary["item"]), self.items_), bool)
        return np.diff(filter_offsets(offsets, is_kept[codes])) > 0

    def _read_in_memory(self, data: Any) -> pa.Table:
        if is_empty_batch(data):
            return pa.table({"id": pa.array([], TEXT), "items": pa.array([], pa.large_list(TEXT))})
        frame = convert_to_frame(data, "items", self._schema.get_expected_shape(), self._schema.options)
        schema = self._schema.apply_frame_shape(frame.shape, later=True)
        prices = read_prices(schema.options) if schema.options.prices else None
        grouped, _ = read_transactions(frame.table, schema, prices)
        offsets, codes = get_entries(grouped.transactions)
        items = make_list_array(offsets, combine_chunks(grouped.dictionary["item"]).take(codes))
        return convert_utilities_to_decimals(grouped.transactions.set_column(1, "items", items), grouped.scale)

    def _read_by_export(self, data: Any) -> pa.Table:
        """Read a store, files or a Dask collection, sorted by id."""
        cluster_keywords = self._get_keywords(ClusterOptions)
        paths = get_paths(data)
        with self._create_work_directory() as directory:
            if len(paths) == 1 and open_manifest(filesystem.make_absolute(paths[0])):
                store_path = data
            else:
                store_path = f"{directory}/store"
                api.ingest(data, store_path, **self._get_keywords(ReadOptions), **cluster_keywords)
            api.export(store_path, f"{directory}/all.parquet", **cluster_keywords)
            table = read_parquet(f"{directory}/all.parquet").combine_chunks()
        return table.take(sort_id_indices(table["id"]))


def _prepare_input(data: Any) -> Any:
    """Keep a list of strings from being read as paths, since it is more likely a malformed list of baskets."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], str):
        return iter(data)
    return data


def _is_in_memory(data: Any) -> bool:
    return not (is_from_package(data, "dask") or get_paths(data))


def _extract_row_ids(data: Any, schema: InputSchema) -> pa.Array | None:
    """Return the id of each row, or None unless `data` is a table in which each row is a transaction."""
    if is_from_package(data, "dask"):
        id_columns = [name for name in getattr(data, "columns", ()) if str(name) in schema.inferred.keys]
        if not id_columns:
            return None
        data = data[id_columns].compute()
    if not hasattr(data, "shape") and not hasattr(data, "__arrow_c_stream__"):
        return None
    return read_row_ids(convert_to_frame(data, "items", None, ReadOptions(layout="table")).table, schema)
