"""`pack_dataset`: a Hugging Face dataset or an Arrow table, packed once and for all."""

from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import numpy as np

from loadmaster.batches import samples as arguments
from loadmaster.batches.array_plan import digest
from loadmaster.batches.packing import Rules
from loadmaster.errors import InputError, naming
from loadmaster.files.arrays import is_instance, selected_rows
from loadmaster.options import checked, switch

if TYPE_CHECKING:
    from loadmaster.batches.packed_table import PackedTable

Data = TypeVar("Data")


@checked()
def pack_dataset(
    dataset: Data,
    seq_len: arguments.Capacity,
    *,
    effort: arguments.PackingEffort = "default",
    max_samples: arguments.MaxSamples = None,
    multiple: arguments.Multiple = 1,
    oversize: arguments.OversizeRule = "error",
    budgets: arguments.BudgetCaps = None,
    footprints: arguments.Footprints = None,
    keep_in_memory: Annotated[bool, switch("write no cache file")] = False,
) -> Data:
    """Packs a `datasets.Dataset`, each split of a `DatasetDict`, or a `pyarrow.Table` into rows of `seq_len` tokens.

    List columns have one entry a token and are joined end to end. Any other column becomes a list with one entry a
    sample, as is the new column `seq_lengths`. The new `position_ids` has the same boundaries, and `labels` has the
    masks of the loss, since trainers keep those two. Padding and `attention_mask` are taken out. Empty samples are left
    out, with a warning.

    The options are those of `pack`, but a budget without a footprint reads the column of its name. A dataset on disk
    is packed into a cache file beside it, as by `Dataset.map`, unless `keep_in_memory` is set. Tokens are copied on
    two threads, which end with the call. That is fastest for lists of plain numbers with no nulls.
    """
    rules = Rules(seq_len, multiple, max_samples, oversize)

    def packed_table(table: Any, selected: Any) -> "PackedTable":
        from loadmaster.batches.packed_table import PackedTable

        return PackedTable(table, selected, rules, budgets, footprints, effort)

    def packed_split(split: Any) -> Any:
        return _as_dataset(packed_table(split.data.table, selected_rows(split)), split, keep_in_memory)

    if is_instance(dataset, "pyarrow", "Table"):
        return cast(Data, packed_table(dataset, None).whole())
    if is_instance(dataset, "datasets", "Dataset"):
        return cast(Data, packed_split(dataset))
    if not is_instance(dataset, "datasets", "DatasetDict"):
        kind = type(dataset).__name__
        raise InputError(f"dataset must be a datasets.Dataset, a DatasetDict or a pyarrow.Table, not of type {kind}")
    if footprints is not None:
        raise InputError("footprints cannot serve several splits: keep them in columns named as the budgets are")
    splits: Any = type(dataset)()
    for name, split in cast(Any, dataset).items():
        with naming(f"split {name!r}"):
            splits[name] = packed_split(split)
    return cast(Data, splits)


def _as_dataset(table: "PackedTable", dataset: Any, keep_in_memory: bool) -> Any:
    import datasets

    schema = table.between(0, 0).schema
    features = _packed_features(dataset.features, schema)
    # Left to itself, datasets would make a fingerprint by pickling and hashing every token.
    fingerprint = digest([np.frombuffer(f"{dataset._fingerprint} {schema.names}".encode(), np.uint8), *table.rows])
    if dataset.cache_files and len(dataset) and not keep_in_memory:
        # `map` knows where cache files go and when to reuse them. It gets one row for each block, only to count by.
        counter = dataset.select([0] * table.blocks, keep_in_memory=True).with_format("arrow")
        with table.building_ahead() as block:
            packed = counter.map(
                lambda _, numbers: block(numbers[0]),
                with_indices=True,
                batched=True,
                batch_size=1,
                features=features,
                remove_columns=dataset.column_names,
                new_fingerprint=fingerprint,
                desc="Packing blocks of rows",
            )
    else:
        info = dataset.info.copy()
        info.features = features
        packed = datasets.Dataset(table.whole(), info=info, split=dataset.split, fingerprint=fingerprint)
    form = dataset.format
    hidden = set(dataset.column_names) - {*form["columns"], "position_ids"}
    packed.set_format(**{**form, "columns": [name for name in features if name not in hidden] if hidden else None})
    return packed


def _packed_features(features: Any, schema: Any) -> Any:
    """Those of the schema, but a column whose values keep their type keeps what else is known, such as class names."""
    import datasets

    def packed(name: str, plain: Any) -> Any:
        feature = features.get(name, plain)
        if not isinstance(feature, datasets.List | datasets.LargeList):
            feature = datasets.List(feature)
        rich = type(plain)(feature.feature)
        return rich if datasets.Features({name: rich}).type == datasets.Features({name: plain}).type else plain

    plain = datasets.Features.from_arrow_schema(schema)
    return datasets.Features({name: packed(name, feature) for name, feature in plain.items()})
