"""Which statements may run: one SELECT that calls no function with a reach beyond its arguments."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.text import shorten

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Other table functions read files, change settings or take raw pointers, even inside a SELECT.
TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree")
_SETTINGS = ("current_setting", "getenv", "duckdb_settings", "pg_settings")


def check_statement(connection: "DuckDBPyConnection", sql: str) -> None:
    statements = connection.extract_statements(sql)
    if not statements:
        raise TraceLensError("bad_argument", "sql holds no statement. Leave it out to list the views.")
    # A relation, since binding a parameter imports pandas.
    quoted = sql.replace("'", "''")
    (serialised,) = connection.sql(f"SELECT json_serialize_sql('{quoted}')").fetchall()[0]
    try:
        tree = json.loads(serialised)
    except RecursionError:
        raise TraceLensError("bad_argument", "The statement nests too deeply. Simplify it.") from None
    if len(statements) > 1 or statements[0].type.name != "SELECT" or tree["error"]:
        hint = " A PIVOT needs its values listed: ON category IN ('gemm', 'reduce')." if "pivot" in sql.lower() else ""
        raise TraceLensError("not_allowed", f"A query is one read-only statement: SELECT, DESCRIBE or SUMMARIZE.{hint}")
    for node in _nodes(tree):
        name = str(node.get("function_name") or node.get("table_name") or "").lower()
        if node.get("type") == "TABLE_FUNCTION":
            name = str(node["function"].get("function_name")).lower()
        if name in _SETTINGS or (node.get("type") == "TABLE_FUNCTION" and name not in TABLE_FUNCTIONS):
            raise TraceLensError(
                "not_allowed",
                f"{shorten(name, 60)} is not available: a query reads the trace's views, and no files or settings. "
                f"Table functions that it may call: {', '.join(TABLE_FUNCTIONS)}.",
            )


def without_ending(sql: str) -> str:
    """Without its closing semicolons and comments, so that it can be a subquery."""
    import duckdb

    text = sql.encode(errors="replace")
    for offset, kind in reversed(duckdb.tokenize(text.decode())):
        if kind.name != "comment" and not text.startswith(b";", offset):
            break
        text = text[:offset]
    return text.decode(errors="ignore")


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node
