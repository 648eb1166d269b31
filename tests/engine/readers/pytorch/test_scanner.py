"""The compiled scanner must change nothing but the time: every test reads a text with it and without it."""

import itertools
import json
import random
from contextlib import closing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.readers.pytorch.odd_events import odd_array, with_damage
from tracelens_mcp.engine.readers import pytorch
from tracelens_mcp.engine.readers.jsonstream import Batch, decode_list, scanner
from tracelens_mcp.engine.readers.jsonstream.repair import is_utf8
from tracelens_mcp.engine.readers.pytorch import events
from tracelens_mcp.engine.readers.pytorch.collector import Collector
from tracelens_mcp.engine.readers.pytorch.templates import SCANNER
from tracelens_mcp.engine.readers.source import read_head
from tracelens_mcp.engine.runtime.errors import TraceLensError

needs_scanner = pytest.mark.skipif(not scanner.is_available(), reason="the scanner was not built")


def columns_of(table):
    return {name: (values.dtype, values.tobytes()) for name, values in table.columns().items()}


def collected(collector):
    """All that a collector holds, in its order."""
    tables = ("host", "gpu", "memory", "syncs", "flows", "launch_flows", "begins_and_ends")
    pools = (collector.lanes.all, collector.stream_keys, collector.names, collector.blobs, collector.thread_names)
    return (
        collector.event_count,
        repr(list(map(list, pools))),
        [list(map(columns_of, getattr(collector, name))) for name in tables],
    )


def is_scanned_alike(text):
    """Whether the scanner took the chunk. If it did, the decoder must accept the chunk too, and collect the same."""
    scanned, decoded = Collector(), Collector()
    with closing(scanner.ScanningDecoder(SCANNER, events.Event, scanned.add_templates, 1)) as decoder:
        taken = decoder.submit(text)()
    if taken:
        assert is_utf8(text)
        decoded.add(Batch(decode_list(text, events.Event), text))
    assert collected(scanned) == collected(decoded)
    return taken


def read(path, chunk_bytes, with_scanner):
    """The tables of a file, or its error: from the scanner on several threads, or from the decoder alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanner, "is_available", lambda: with_scanner)
        try:
            recordings = pytorch.read([path], 4 if with_scanner else 1, chunk_bytes)
        except TraceLensError as error:
            return error.message
    tables = ("host", "gpu", "memory", "syncs", "flows")
    return [
        (each.metadata, each.names, each.blobs, [columns_of(getattr(each, name)) for name in tables])
        for each in recordings
    ]


@needs_scanner
def test_events_that_differ_only_in_numbers_share_a_template():
    text = b"""[{"name": "mm", "ts": 1700000000000000.001, "dur": 2.5, "args": {"correlation": 7, "Ev Idx": 3}},
                {"name": "add", "ts": 1e3, "dur": 0.0004, "args": {"correlation": -1, "Input Dims": [[2, 3]]}},
                {"name": "mm", "ts": 6, "dur": 0, "bp": [{"a": null}], "args": {"correlation": 8, "Ev Idx": 4}}]"""

    templates, repeats = SCANNER.scan(text)

    assert templates == (
        b'[{"name":"mm","ts":0,"dur":0,"args":{"correlation":0}},'
        b'{"name":"add","ts":1e3,"dur":0.0004,"args":{"correlation":-1,"Input Dims":[[2, 3]]}}]'
    )
    assert repeats.template.tolist() == [0, 1, 0]
    assert {name: values.tolist() for name, values in repeats.numbers.items() if values.any()} == {
        "start": [1_700_000_000_000_000_001, 0, 6000],
        "duration": [2500, 0, 0],
        "correlation": [7, 0, 8],
    }


@needs_scanner
@pytest.mark.parametrize(
    "value",
    [b"01", b"1.", b".5", b"-", b"1e", b"+1", b"1,5", b"NaN", b"tru", b'"\n"', b'"\\x"', b'"\\u12"', b'"\\ud800"',
     b'"\xff"', b'"open', b"[1,]", b"[1}", b'{"a"}', b'{"a":1,}', b"{1:2}", b"[" * 17 + b"]" * 17, b"1\0", b""],
)  # fmt: skip
@pytest.mark.parametrize("key", [b"ts", b"name", b"unread"])
def test_a_chunk_with_a_value_that_is_not_plain_json_is_declined(key, value):
    event = b'[{"ph": "X", "cat": "cpu_op", "pid": 1, "tid": 1, "%b": %b}]'

    assert SCANNER.scan(event % (key, b"1")) is not None
    assert SCANNER.scan(event % (key, value)) is None


@needs_scanner
@pytest.mark.parametrize("event", [b'[{"name": "%b"}]', b'[{"unread": "padding %b and more padding"}]', b'[{"%b": 1}]'])
def test_only_text_that_python_reads_as_utf8_is_scanned(event):
    edges = (0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0)  # where the valid ranges of a second byte begin and end
    for first, second, rest in itertools.product(range(0x80, 0x100), edges, (b"", b"\x80", b"\x80\xbf", b"\x80A")):
        text = bytes([first, second]) + rest

        assert (SCANNER.scan(_padded(event % text)) is not None) == is_utf8(text), text


def _padded(chunk):
    """Long enough for the scanner to have a row for its event."""
    return chunk[:-1] + b" " * 32 + b"]"


@needs_scanner
def test_odd_chunks_collect_the_same_with_and_without_the_scanner():
    taken = [is_scanned_alike(odd_array(random.Random(seed), 30)) for seed in range(150)]

    assert sum(taken) > 75


@needs_scanner
@settings(max_examples=200)
@given(st.integers(0, 4 * 10**15 + 10), st.integers(0, 10**13), st.from_regex(r"(\.[0-9]{1,4})?", fullmatch=True))
def test_times_of_any_size_are_the_same_to_the_nanosecond(start, duration, fraction):
    event = f'[{{"ph": "X", "cat": "kernel", "ts": {start}{fraction}, "dur": {duration}{fraction}}}]'

    assert is_scanned_alike(event.encode())


@needs_scanner
@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_file_gives_the_same_tables_and_notices(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "trace.json"
    path.write_bytes(b'{"traceEvents": %b}' % with_damage(chance, odd_array(chance, 400)))

    assert read(path, 2048, with_scanner=True) == read(path, 2048, with_scanner=False)


@needs_scanner
def test_every_public_trace_gives_the_same_tables(corpus):
    files = [path for path in sorted(corpus.rglob("*.json*")) if path.is_file()]
    traces = [path for path in files if is_chrome_trace(path)]

    assert traces
    for path in traces:
        assert read(path, 2**16, with_scanner=True) == read(path, 2**16, with_scanner=False), path.name


def is_chrome_trace(path):
    try:
        return pytorch.recognises(path, read_head(path))
    except TraceLensError:
        return False


def test_the_scanner_is_told_every_key_that_the_decoder_reads():
    def keys(kinds):
        return {field.encode_name for kind in kinds for field in msgspec.structs.fields(kind)}

    structs = [kind for kind in vars(events).values() if isinstance(kind, type) and issubclass(kind, msgspec.Struct)]

    assert keys(structs) == keys([events.Event, *events.ARGUMENT_KINDS])


def test_a_lower_limit_on_nesting_holds_in_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACELENS_MAX_JSON_DEPTH", "8")
    plain = {"ph": "X", "cat": "cpu_op", "name": "mm", "ts": 1, "dur": 1}
    deep = {**plain, "args": {"unread": [[[[[[[[]]]]]]]]}}
    path = tmp_path / "trace.json"
    path.write_text(json.dumps([plain] * 300 + [deep] + [plain] * 300), "utf-8")

    with pytest.raises(TraceLensError, match="nesting"):
        pytorch.read([path], chunk_bytes=2048)
