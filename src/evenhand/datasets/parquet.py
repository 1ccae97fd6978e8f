"""Read Parquet files, after checking their decoded size."""

from pathlib import Path
from typing import TYPE_CHECKING

from evenhand.datasets.limits import CELL_BYTES, check_row_count, check_unpacked_size, get_unpacked_limit
from evenhand.errors import InputError, get_first_line

if TYPE_CHECKING:
    from pyarrow import Array
    from pyarrow.parquet import FileMetaData


def read_parquet(path: Path) -> list[dict[str, object]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_row_count(path, file.metadata.num_rows)
            _check_decoded_size(path, file.metadata)
            return list(file.read().to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a Parquet file ({get_first_line(error)}). Save it again.") from None


def _check_decoded_size(path: Path, metadata: FileMetaData) -> None:
    """Check the total length of the values without expanding them. The stored sizes count a repeated value once."""
    import pyarrow.parquet

    columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    chunks = [
        (metadata.row_group(group).column(index), column)
        for group in range(metadata.num_row_groups)
        for index, column in enumerate(columns)
    ]
    stored_sizes = [chunk.total_uncompressed_size for chunk, _ in chunks]
    check_unpacked_size(path, sum(stored_sizes))
    byte_count = sum(chunk.num_values * max(CELL_BYTES, column.length) for chunk, column in chunks)
    check_unpacked_size(path, byte_count)
    # pyarrow cannot keep delta-encoded strings as a dictionary. No value is longer than its chunk, so they are
    # decoded in batches that cannot exceed the limit.
    delta_sizes = {
        chunk.path_in_schema: chunk.total_uncompressed_size
        for chunk, _ in sorted(chunks, key=lambda pair: pair[0].total_uncompressed_size)
        if any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    }
    batch_size = min(1 << 16, max(1, get_unpacked_limit(path) // max(1, sum(delta_sizes.values()))))
    dictionary_columns = [column.path for column in columns if column.path not in delta_sizes]
    with pyarrow.parquet.ParquetFile(path, read_dictionary=dictionary_columns) as file:
        for group in range(metadata.num_row_groups):
            for batch in file.iter_batches(batch_size, row_groups=[group]):
                byte_count += sum(map(_measure_array, batch.columns))
                check_unpacked_size(path, byte_count)


def _measure_array(array: Array) -> int:
    """Return the size in bytes of an Arrow array once its dictionaries are expanded."""
    import pyarrow
    import pyarrow.compute

    match array:
        case pyarrow.DictionaryArray() if not pyarrow.types.is_primitive(array.type.value_type):
            lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
            return int(lengths.sum().as_py() or 0)
        case pyarrow.StructArray():
            return sum(map(_measure_array, array.flatten()))
        case pyarrow.ListArray() | pyarrow.LargeListArray() | pyarrow.FixedSizeListArray():
            return _measure_array(array.values)
    return int(array.nbytes)
