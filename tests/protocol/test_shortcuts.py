import pyarrow as pa
import pytest

from finitewatch.protocol.batch_checks import BatchChecker
from finitewatch.protocol.batches import schema_digest
from finitewatch.protocol.fields import encode_object
from finitewatch.protocol.messages import Reply
from finitewatch.protocol.record_types import KERNELS, TENSORS
from finitewatch.protocol.refusals import RefusedError


def stream_of(columns, is_legacy=False):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(use_legacy_format=is_legacy)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_schemas_digest_follows_its_names_and_types_and_not_its_rows(is_legacy):
    tables = [{"a": [1]}, {"a": [2, 3]}, {"b": [1]}, {"a": [1.0]}]
    digests = [schema_digest(stream_of(each, is_legacy)) for each in tables]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_a_schema_that_was_good_for_tensors_is_checked_again_for_kernels():
    checker, stream = BatchChecker(), stream_of({"record": ["later"]})
    assert checker.count_rows(stream, TENSORS) == 1
    with pytest.raises(RefusedError, match="no `kernel`"):
        checker.count_rows(stream, KERNELS)


def test_an_ack_is_encoded_like_any_other_reply():
    assert Reply(12).encode() == encode_object({"v": 1, "type": "ack", "seq": 12})
