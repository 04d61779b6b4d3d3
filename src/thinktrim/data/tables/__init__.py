"""Tables as people save them, read with every value as it was typed, and written back safely."""

from thinktrim.data.tables.columns import (
    columns_named,
    find_column,
    name_key,
    name_rows,
    read_cells,
    some,
)
from thinktrim.data.tables.formats import read_table, table_suffix, write_table

__all__ = [
    "columns_named",
    "find_column",
    "name_key",
    "name_rows",
    "read_cells",
    "read_table",
    "some",
    "table_suffix",
    "write_table",
]
