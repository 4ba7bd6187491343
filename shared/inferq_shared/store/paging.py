"""Lists that are read a page at a time."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, Select


@dataclass(frozen=True)
class Page:
    limit: int
    # The last id of the page before. It still works once that row has been deleted.
    after: str | None = None
    ascending: bool = False


def read_page(
    connection: Connection, query: Select[*tuple[Any, ...]], page: Page
) -> tuple[list[Row[*tuple[Any, ...]]], bool]:
    """The page's rows, and whether more follow."""
    key = query.selected_columns.id
    if page.after:
        query = query.where(key > page.after if page.ascending else key < page.after)
    rows = list(connection.execute(query.order_by(key if page.ascending else key.desc()).limit(page.limit + 1)))
    return rows[: page.limit], len(rows) > page.limit
