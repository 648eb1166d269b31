"""Runs one statement, in a process that is ended afterwards.

DuckDB's own limits do not reach inside one long function call or one huge value, so the process watches its time
and its memory too, and is killed with the statement still running.
"""

import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracelens_mcp.engine import limits
from tracelens_mcp.engine.analyses.query.cells import Reply, fetch
from tracelens_mcp.engine.analyses.query.statement import check_statement, without_ending
from tracelens_mcp.engine.analyses.query.transfer import ColumnData, TableData
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.text import shorten

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

POLL_S = 0.02
MESSAGE_WIDTH = 700
ENGINE_BYTES = 2**28  # what DuckDB and its threads take beside the memory that it accounts for


@dataclass(frozen=True)
class Request:
    sql: str
    tables: list[TableData]
    id_prefix: str
    limit: int | None
    offset: int
    seconds: int
    memory_bytes: int


def run(request: Request) -> Reply:
    connection = _connect(request)
    deadline, most_bytes = time.monotonic() + request.seconds, _peak_bytes() + request.memory_bytes + ENGINE_BYTES
    outcome: Future[Reply] = Future()

    def answer() -> None:
        try:
            outcome.set_result(_answer(connection, request))
        except Exception as error:
            outcome.set_exception(error)

    running = threading.Thread(target=answer, daemon=True)
    running.start()
    while not outcome.done():
        running.join(POLL_S)
        if _peak_bytes() > most_bytes:
            raise limits.QUERY_BYTES.exceeded("This query")
        if time.monotonic() > deadline:
            raise limits.QUERY_SECONDS.exceeded("This query")
    return outcome.result()


def _connect(request: Request) -> "DuckDBPyConnection":
    import duckdb
    import pyarrow as pa

    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": "",
        "memory_limit": f"{request.memory_bytes}B",
    }
    connection = duckdb.connect(config=settings)
    connection.execute("SET enable_external_access = false")
    for table in request.tables:
        columns = pa.Table.from_arrays(list(map(_arrow, table.columns)), names=[each.name for each in table.columns])
        connection.register(f"_{table.name}", columns)
        shown = (f'{each.kind.expression(each.name, request.id_prefix)} AS "{each.name}"' for each in table.columns)
        connection.execute(f'CREATE VIEW "{table.name}" AS SELECT {", ".join(shown)} FROM "_{table.name}"')
    connection.execute("SET lock_configuration = true")
    return connection


def _arrow(column: ColumnData) -> Any:
    import pyarrow as pa

    from tracelens_mcp.engine.loading import arrow

    numbers = arrow.from_numpy(column.numbers)
    if column.pool is None:
        return numbers
    texts = arrow.from_bytes([text.encode(errors="replace") for text in column.pool], as_text=True)
    return pa.DictionaryArray.from_arrays(numbers, texts)


def _answer(connection: "DuckDBPyConnection", request: Request) -> Reply:
    import duckdb

    try:
        sql = without_ending(request.sql)
        check_statement(connection, sql)
        return fetch(connection.sql(sql), request.limit, request.offset)
    except (duckdb.OutOfMemoryException, MemoryError):
        raise limits.QUERY_BYTES.exceeded("This query") from None
    except duckdb.PermissionException:
        raise TraceLensError("not_allowed", "A query reads the trace's views only, and no files.") from None
    except duckdb.Error as error:
        # DuckDB's guesses at a table include its catalogue and the raw tables, and its pointer needs line breaks.
        message = str(error).partition("\n\nLINE ")[0]
        message = message.partition("\nDid you mean")[0] if "Table with name" in message else message
        raise TraceLensError("bad_argument", shorten(" ".join(message.split()), MESSAGE_WIDTH)) from None


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
