import pyarrow as pa
import pytest

from finitewatch.protocol.batches import decode_batch

PLAIN = pa.record_batch(
    {
        "kernel": pa.array(["gemm", "", "söftmax"]),
        "precision": pa.array([None, "fp16", "fp32"], pa.large_string()),
        "signed": pa.array([-1, None, 2**62]),
        "unsigned": pa.array([0, 2**64 - 1, None], pa.uint64()),
        "single": pa.array([0.1, float("inf"), None], pa.float32()),
        "flag": pa.array([True, None, False]),
    }
)
CODED = pa.record_batch({"kernel": pa.array(["a", "b", "a"]).dictionary_encode(), "x": [1, 2, 3]})
RECODED = pa.record_batch({"kernel": pa.array(["c", "a"]).dictionary_encode(), "x": [4, 5]})
NESTED = pa.record_batch({"x": pa.ListArray.from_arrays([0, 1, 3], CODED["kernel"])})

legacy_or_not = pytest.mark.parametrize("is_legacy", [False, True], ids=["current", "legacy"])


def stream_of(schema, batches, is_legacy=False):
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(use_legacy_format=is_legacy)
    with pa.ipc.new_stream(sink, schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def by_the_reader(stream):
    return pa.ipc.open_stream(stream).read_all()


def outcome(decode, stream):
    """The table with its metadata and chunks, or the kind of error."""
    try:
        table = decode(stream)
    except (pa.ArrowException, OSError) as error:
        return type(error)
    table.validate(full=True)
    return table.schema.serialize().to_pybytes(), [b.to_pydict() for b in table.to_batches()]


def assert_decoded_as_by_the_reader(stream):
    expected = outcome(by_the_reader, stream)
    assert isinstance(expected, tuple)
    for given in (stream, pa.py_buffer(stream)):  # the second finds the schema remembered
        assert outcome(decode_batch, given) == expected


@legacy_or_not
@pytest.mark.parametrize(
    ("schema", "batches"),
    [
        pytest.param(PLAIN.schema, [PLAIN], id="one batch"),
        pytest.param(PLAIN.schema, [PLAIN, PLAIN[:0], PLAIN[1:], PLAIN[2:]], id="several batches"),
        pytest.param(PLAIN.schema, [], id="no batch"),
        pytest.param(pa.schema([]), [], id="no column"),
        pytest.param(pa.schema({"x": pa.null()}), [pa.record_batch({"x": [None]})], id="nulls"),
        pytest.param(CODED.schema, [CODED, CODED[1:]], id="dictionary"),
        pytest.param(CODED.schema, [CODED, RECODED], id="replaced dictionary"),
        pytest.param(CODED.schema, [], id="dictionary and no batch"),
        pytest.param(NESTED.schema, [NESTED], id="nested dictionary"),
    ],
)
def test_a_stream_gives_the_table_that_arrows_reader_gives(schema, batches, is_legacy):
    assert_decoded_as_by_the_reader(stream_of(schema, batches, is_legacy))


@pytest.mark.parametrize("size", [1, 200_000], ids=["short", "too long to remember"])
def test_streams_that_differ_only_in_metadata_each_keep_their_own(size):
    for of_field, of_schema in ("aa", "ab", "ba"):
        field = pa.field("x", pa.int64(), nullable=False, metadata={"unit": of_field * size})
        schema = pa.schema([field], {"sender": of_schema})
        stream = stream_of(schema, [pa.record_batch([[1, 2]], schema=schema)])
        assert_decoded_as_by_the_reader(stream)
        assert decode_batch(stream).schema.equals(schema, check_metadata=True)


def test_streams_of_one_schema_each_give_their_own_rows():
    for batch in (PLAIN[:1], PLAIN[1:]):
        assert decode_batch(stream_of(PLAIN.schema, [batch])).to_pydict() == batch.to_pydict()


@legacy_or_not
def test_bytes_after_the_end_of_a_stream_are_ignored(is_legacy):
    assert_decoded_as_by_the_reader(2 * stream_of(PLAIN.schema, [PLAIN], is_legacy))


@legacy_or_not
@pytest.mark.parametrize("batch", [PLAIN, CODED], ids=["plain", "dictionary"])
def test_a_stream_cut_anywhere_raises_or_ends_as_with_arrows_reader(batch, is_legacy):
    stream = stream_of(batch.schema, [batch, batch[1:]], is_legacy)
    for size in range(len(stream)):
        assert outcome(decode_batch, stream[:size]) == outcome(by_the_reader, stream[:size]), size
    with pytest.raises((pa.ArrowException, OSError)):
        decode_batch(stream[:-12])
