"""The one layer through which every user's file is read. Whatever is wrong with a file is an `InputError`."""

from loadmaster.inputs.reading.documents import read_builtin, read_document, read_json
from loadmaster.inputs.reading.fields import check_format, is_saved_result, known_fields
from loadmaster.inputs.reading.rows import Row
from loadmaster.inputs.reading.tables import Table, read_table
from loadmaster.inputs.reading.text import as_path, file_label

__all__ = [
    "Row",
    "Table",
    "as_path",
    "check_format",
    "file_label",
    "is_saved_result",
    "known_fields",
    "read_builtin",
    "read_document",
    "read_json",
    "read_table",
]
