"""The results are a function of the records and their times of arrival, and of nothing else."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finitewatch.daemon.checkpoint_file import committed_state, encode_state
from finitewatch.exporters.job_list import list_jobs
from finitewatch.history.store import Store
from finitewatch.journal.local.files import FileJournal
from finitewatch.reports.roofline.report import roofline_report
from finitewatch.stages.pipeline import Pipeline
from finitewatch.stages.policy import Policy
from tests.rig.offline import Script, advance, catalog_of, scrape

pytestmark = pytest.mark.slow

CATALOG = catalog_of("""
metrics:
  ratio: {expr: hits / misses, max: 10}
  pooled: {expr: SUM(hits) / SUM(misses)}
  spread: {expr: STD(hits) + MAX(hits) - MIN(misses)}
counters:
  hits: {sentinels: [777]}
""")
# So tight that every cap, window and expiry comes into play.
POLICY = Policy(
    max_series=200,
    max_series_per_job=100,
    max_jobs=3,
    silent_after_seconds=6,
    expire_after_seconds=3,
    slice_seconds=2,
    max_kernels=12,
    max_kernels_per_job=5,
)
NUMBERS = st.sampled_from([None, math.nan, math.inf, -math.inf, 0.0, 1.0, 3.0, 64.0, 777.0, -2.0])
COLUMNS = [("hits", "misses", "flops"), ("duration_ns", "flops", "dram_bytes"), ("hits",)]


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 12))

    def column(values):
        return draw(st.lists(values, min_size=rows, max_size=rows))

    numbers = {n: pa.array(column(NUMBERS), pa.float64()) for n in draw(st.sampled_from(COLUMNS))}
    return pa.table({"kernel": column(st.sampled_from("abcdefghij"))} | numbers)


EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["A", "A", "B", "C", "D"]),
        st.sampled_from(["n0", "n0", "n1", "n2", "n3", "n4"]),
        st.one_of(tables(), tables(), tables(), st.just("goodbye")),
        st.sampled_from([0, 0, 0, 0, 1, 2, 5]),
    ),
    min_size=4,
    max_size=14,
)


def entries_of(events, random=None):
    """With `random`, each table is cut into batches at random."""
    script = Script()
    for job_id, node, table, pause in events:
        script.idle(pause)
        if isinstance(table, str):
            script.say(table, job_id, node=node)
            continue
        while table.num_rows:
            rows = random.randint(1, table.num_rows) if random else table.num_rows
            script.send(table.slice(0, rows), job_id, node=node)
            table = table.slice(rows)
    return script.entries


def flat(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flat(item, (*path, name)).items()}


def results(pipeline, notices, with_incidents=True):
    """A burst is judged after each batch, so where those end can matter to it."""
    snapshot = pipeline.snapshot()
    if not with_incidents:
        snapshot = replace(snapshot, findings={})
    samples = {
        (sample.name, *sample.labels.items()): sample.value
        for sample in scrape(snapshot).all
        if sample.name.startswith("finitewatch_")
    }
    rooflines = {job_id: roofline_report(snapshot, job_id) for job_id in snapshot.jobs}
    # An incident is logged as it stands at the end of a pass.
    logged = sorted(repr(notice) for notice in notices if notice.cause != "incident")
    return flat([samples, rooflines, list_jobs(snapshot), logged])


def in_one_go(entries, with_incidents=True):
    pipeline = Pipeline(CATALOG, POLICY)
    return results(pipeline, advance(pipeline, entries), with_incidents)


@settings(max_examples=settings.default.max_examples // 6)
@given(EVENTS, st.randoms(use_true_random=False))
def test_results_do_not_depend_on_how_records_were_split_into_batches(events, random):
    pipeline, notices = Pipeline(CATALOG, POLICY), []
    entries = entries_of(events, random)
    while entries:
        count = random.randint(1, 6)
        notices += advance(pipeline, entries[:count])
        entries = entries[count:]
    split, whole = results(pipeline, notices, False), in_one_go(entries_of(events), False)
    assert split == pytest.approx(whole)


@settings(max_examples=settings.default.max_examples // 6)
@given(EVENTS, st.randoms(use_true_random=False))
def test_results_do_not_depend_on_when_the_journal_is_replayed(events, random):
    entries = entries_of(events)
    notices = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rest = list(entries)
        while True:  # each turn is one life of a daemon, which ends in a crash
            store = Store(folder)
            state, position = committed_state(folder, store.manifest), store.manifest.position
            journal = FileJournal(folder / "journal", committed=position)
            count = random.randint(1, 8)
            journal.append(rest[:count])
            rest = rest[count:]
            pipeline, uncommitted = Pipeline(CATALOG, POLICY, state), []
            while position < journal.end:
                read, position = journal.read(position, random.randint(1, 4000))
                uncommitted += advance(pipeline, read)
                if random.random() < 0.3:
                    state = pipeline.state
                    store.commit(position, state.next_record, encode_state(state), [])
                    journal.release(position)
                    notices, uncommitted = notices + uncommitted, []
            journal.close()
            if not rest:
                break
    assert results(pipeline, notices + uncommitted) == pytest.approx(in_one_go(entries))
