import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

import bigtx
from tests.datasets import generate_planted_baskets
from tests.helpers import assert_refused, read_assignments, read_store_contents, run_command, write_baskets, write_file

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "jobs"
APPEND_AND_CLUSTER = """
[[stage]]
command = "ingest"
inputs = "in/{date}"
output = "store"
layout = "basket"
append = true
keep-last = 3

[[stage]]
command = "clope"
inputs = "store"
output = "out/{date}"
repulsion = 2
"""
APPEND_AND_EXPORT = """
[[stage]]
command = "ingest"
inputs = "days/{date}.csv"
output = "store"
id = "id"
item = "item"
append = true

[[stage]]
command = "sample"
inputs = "store"
output = "nightly/{date}"
fraction = 1

[[stage]]
command = "export"
path = "nightly/{date}"
output = "crm.csv"
overwrite = true
"""
REBUILD_AND_EXPORT = """
[[stage]]
command = "ingest"
inputs = "days/{date}.csv"
output = "latest"
id = "id"
item = "item"
overwrite = true

[[stage]]
command = "export"
path = "latest"
output = "OUTPUT"
overwrite = true
"""


@pytest.fixture
def daily_files(tmp_path):
    for day in (1, 2, 3, 8):
        write_file(tmp_path / f"days/2026-03-0{day}.csv", f"id,item\n{day},tea\n")


@pytest.fixture
def nightly_job(tmp_path, daily_files):
    job = write_file(tmp_path / "job.toml", APPEND_AND_EXPORT)
    bigtx.job(job, date="2026-03-01", until="2026-03-02")
    return job


def read_ids(path):
    return sorted(pd.read_csv(path).id)


def write_daily_baskets(directory, day, name="a", count=10):
    baskets, _ = generate_planted_baskets(count, seed=day)
    write_baskets(directory / f"in/2026-03-0{day}/{name}.dat", baskets)


def run_and_count_transactions(job, **options):
    """Run a job, and return the transaction count of each result."""
    summaries = [stage["summary"] for stage in bigtx.job(job, **options)["stages"]]
    return [summary["transactions"] for summary in summaries if summary["kind"] == "result"]


def test_daily_log_example_keeps_cluster_numbers(log, tmp_path):
    job = shutil.copy(EXAMPLE_DIRECTORY / "daily-log.toml", tmp_path)
    header, *lines = log.read_text().splitlines(keepends=True)
    rows = np.array(lines, object)
    row_ids = np.array([line.split("\t")[0] for line in lines], object)
    row_days = np.random.default_rng(0).integers(1, 8, len(rows))
    for day in range(1, 8):
        write_file(tmp_path / f"logs/2026-03-0{day}/a.tsv", header + "".join(rows[row_days == day]))
        summary = bigtx.job(job, date=f"2026-03-0{day}")["stages"][1]["summary"]

    unchanged_ids = sorted(set(row_ids) - set(row_ids[row_days == 7]))
    previous_labels = read_assignments(tmp_path / "topics/2026-03-06").cluster[unchanged_ids]
    labels = read_assignments(tmp_path / "topics/2026-03-07").cluster[unchanged_ids]
    assert len(unchanged_ids) > 100
    assert (previous_labels == labels).mean() >= 0.9
    assert summary["changes"]["gone"] == []
    assert all(stage["summary"]["up_to_date"] for stage in bigtx.job(job, date="2026-03-07")["stages"])


def test_daily_runs_never_reuse_cluster_numbers(tmp_path):
    output = tmp_path / "out"

    def run_day(prefixes):
        baskets = [basket for prefix in prefixes for basket in generate_planted_baskets(200, 1, prefix=prefix)[0]]
        path = write_baskets(tmp_path / "in.dat", baskets)
        summary = bigtx.run(path, output, layout="basket", previous=output if output.exists() else None, overwrite=True)
        clusters = pd.read_parquet(output / "clusters.parquet")
        return dict(zip(clusters.name.str[0], clusters.cluster, strict=True)), summary.get("changes")

    first_numbers, _ = run_day("abc")
    second_numbers, changes = run_day("abd")
    assert second_numbers == {"a": first_numbers["a"], "b": first_numbers["b"], "d": 3}
    assert changes["born"] == [3]
    assert changes["gone"] == [first_numbers["c"]]
    run_day("ab")
    fourth_numbers, _ = run_day("abe")
    assert fourth_numbers["e"] == 4


def test_retail_example_writes_groups_and_itemsets(data, tmp_path):
    sales = pd.read_parquet(data / "online_retail.parquet")[:3000]
    write_file(tmp_path / "sales/2010-12-01.csv", sales.to_csv(index=False))
    job = shutil.copy(EXAMPLE_DIRECTORY / "retail-utility.toml", tmp_path)
    assert "groups/2010-12-01/report.html" in run_command("job", job, "--date", "2010-12-01").stdout
    assert bigtx.info(tmp_path / "itemsets/2010-12-01")["itemsets"] >= 100


def test_numeric_example_exports_segments(tmp_path):
    features, _ = make_blobs(300, 5, centers=3, random_state=0)
    frame = pd.DataFrame(features, columns=list("abcde")).assign(customer=[f"c{index}" for index in range(300)])
    write_file(tmp_path / "customers/2026-03-31.parquet", frame.to_parquet())
    bigtx.job(shutil.copy(EXAMPLE_DIRECTORY / "numeric-table.toml", tmp_path), date="2026-03-31")
    assert pd.read_csv(tmp_path / "segments/latest.csv").nearest.value_counts().tolist() == [100, 100, 100]


def test_dry_run_prints_commands_and_writes_nothing(tmp_path):
    job = shutil.copy(EXAMPLE_DIRECTORY / "numeric-table.toml", tmp_path)
    stdout = run_command("job", job, "--date", "2026-03-31", "--dry-run").stdout
    assert f"bigtx attractors {tmp_path}/customers/2026-03-31.parquet --id customer" in stdout
    assert not (tmp_path / "segments").exists()


def test_command_line_replaces_cluster_table_except_timeout(tmp_path):
    cluster_table = '[cluster]\nworkers = 4\ntimeout = "1m"\n'
    stage_table = '[[stage]]\ncommand = "ingest"\ninputs = "{yesterday:%d}.csv"\noutput = "s"\nno-header = true\n'
    job = write_file(tmp_path / "job.toml", cluster_table + stage_table)
    [stage] = bigtx.job(job, date="2026-03-31", threads=1, dry_run=True)["stages"]
    expected = f"bigtx ingest {tmp_path}/30.csv --no-header --threads 1 --timeout 60 -o {tmp_path}/s"
    assert stage["command_line"] == expected


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (
            'command = "run"\ninputs = "s"\noutput = "o"\nrepulson = 2',
            "stage 2: 'repulson' is not a valid key of run. Did you mean 'repulsion'",
        ),
        ('command = "run"\ninputs = "s"\noutput = "o"\nsigmas = -1', "stage 2: --sigmas must be"),
        ('command = "run"\ninputs = "s"', "needs the key 'output'"),
        ('command = "run"\ninputs = "s"\noutput = ["o"]', "'output' must be a path"),
        ('command = "run"\ninputs = []\noutput = "o"', "'inputs' must be a path"),
        ('command = "run"\ninputs = "{day}"\noutput = "o"', "'day' is not a valid placeholder"),
        ('command = "cluster"', "'cluster' is not a valid command"),
        ('command = "forget"', "'forget' is not a valid command"),
        ("command = run", "line 7"),
    ],
)
def test_invalid_stage_is_reported_before_any_work(tmp_path, stage, message):
    write_file(tmp_path / "in.dat", "a\n")
    first_stage = 'command = "ingest"\ninputs = "in.dat"\noutput = "s"'
    job = write_file(tmp_path / "job.toml", f"[[stage]]\n{first_stage}\n\n[[stage]]\n{stage}\n")
    with assert_refused(message):
        bigtx.job(job)
    assert not (tmp_path / "s").exists()


def test_backfill_and_reruns_of_earlier_days(tmp_path):
    job = write_file(tmp_path / "job.toml", APPEND_AND_CLUSTER)
    for day in (2, 3, 5, 7):
        write_daily_baskets(tmp_path, day)
    for day in (1, 6):
        (tmp_path / f"in/2026-03-0{day}").mkdir()
    assert run_and_count_transactions(job, date="2026-03-01", until="2026-03-07") == [10, 20, 30, 30, 30]
    rerun_summary = bigtx.job(job, date="2026-03-01", until="2026-03-07")
    assert rerun_summary["days_without_input"] == ["2026-03-04"]
    assert all(stage["summary"]["up_to_date"] for stage in rerun_summary["stages"])

    write_daily_baskets(tmp_path, 5, "late", 3)
    store_summary = bigtx.info(tmp_path / "store")
    with assert_refused(r"out/2026-03-05 exists already\. Nothing was changed.*--overwrite"):
        bigtx.job(job, date="2026-03-05")
    assert bigtx.info(tmp_path / "store") == store_summary
    assert run_and_count_transactions(job, date="2026-03-05", overwrite=True) == [23]  # day 2 has expired; 7 is later
    write_daily_baskets(tmp_path, 5, "late", 4)
    counts = run_and_count_transactions(job, date="2026-03-05", until="2026-03-07", overwrite=True, replace=True)
    assert counts == [24, 24, 34]

    write_daily_baskets(tmp_path, 2, "late")
    with assert_refused("older than the 3 days"):
        bigtx.job(job, date="2026-03-02", overwrite=True)


def test_backfill_without_any_input_is_rejected(tmp_path):
    job = write_file(tmp_path / "job.toml", APPEND_AND_CLUSTER)
    with assert_refused("No day from 2025-03-01 to 2025-03-02 has the input"):
        bigtx.job(job, date="2025-03-01", until="2025-03-02")


def test_earlier_date_is_rejected_if_batches_have_no_days(tmp_path):
    for day in (1, 2):
        write_daily_baskets(tmp_path, day)
        bigtx.ingest(tmp_path / f"in/2026-03-0{day}", tmp_path / "store", append=True, layout="basket")
    job = write_file(tmp_path / "job.toml", APPEND_AND_CLUSTER)
    with assert_refused("without a day, and later ones follow"):
        bigtx.job(job, date="2026-03-01")
    write_daily_baskets(tmp_path, 3)
    assert run_and_count_transactions(job, date="2026-03-02", until="2026-03-03") == [20, 30]


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"force": True}, {"dry_run": True}])
def test_earlier_date_keeps_newer_export(tmp_path, nightly_job, options):
    summary = bigtx.job(nightly_job, date="2026-03-01", **options)
    assert read_ids(tmp_path / "crm.csv") == [1, 2]
    assert [stage["later_date"] for stage in summary["skipped_stages"]] == ["2026-03-02"]


def test_backfill_carries_correction_into_export(tmp_path, nightly_job):
    write_file(tmp_path / "days/2026-03-01.csv", "id,item\n100,tea\n")
    run_command("job", nightly_job, "--date", "2026-03-01", "--until", "2026-03-02", "--replace", "--overwrite")
    assert read_ids(tmp_path / "crm.csv") == [2, 100]


def test_export_without_recorded_date_is_as_new_as_the_store(tmp_path, nightly_job):
    (tmp_path / ".crm.csv.date").unlink()
    bigtx.job(nightly_job, date="2026-03-01")
    assert read_ids(tmp_path / "crm.csv") == [1, 2]
    bigtx.job(nightly_job, date="2026-03-03")
    assert read_ids(tmp_path / "crm.csv") == [1, 2, 3]


def test_removed_export_is_written_for_any_date(tmp_path, nightly_job):
    (tmp_path / "crm.csv").unlink()
    bigtx.job(nightly_job, date="2026-03-01")
    assert read_ids(tmp_path / "crm.csv") == [1]


def test_invalid_recorded_date_is_reported(tmp_path, nightly_job):
    write_file(tmp_path / ".crm.csv.date", "yesterday")
    with assert_refused(r"\.crm\.csv\.date must contain a date"):
        bigtx.job(nightly_job, date="2026-03-03")


@pytest.mark.parametrize(
    ("template", "name"), [("crm.csv", "crm.csv"), ("{date:%Y-%m}.csv", "2026-03.csv"), ("{date:%w}.csv", "0.csv")]
)
def test_shared_outputs_are_kept_without_an_appended_store(tmp_path, daily_files, template, name):
    job = write_file(tmp_path / "job.toml", REBUILD_AND_EXPORT.replace("OUTPUT", template))
    for day in ("2026-03-08", "2026-03-01"):
        bigtx.job(job, date=day)
    assert read_ids(tmp_path / name) == [8]


@pytest.mark.parametrize(
    ("template", "name"), [("{date}.csv", "2026-03-01.csv"), ("{date:%w}.csv", "0.csv"), ("{date:%d}.csv", "01.csv")]
)
def test_intermediate_output_is_rebuilt_for_a_dated_export(tmp_path, daily_files, template, name):
    job = write_file(tmp_path / "job.toml", REBUILD_AND_EXPORT.replace("OUTPUT", template))
    for day in ("2026-03-02", "2026-03-01"):
        bigtx.job(job, date=day)
    assert read_ids(tmp_path / name) == [1]


def test_shared_store_keeps_the_newest_date(tmp_path, daily_files):
    job = write_file(tmp_path / "job.toml", REBUILD_AND_EXPORT.replace("OUTPUT", "crm.csv"))
    for day in ("2026-03-02", "2026-03-01"):
        bigtx.job(job, date=day)
    assert read_store_contents(tmp_path / "latest") == {"2": {"tea"}}
