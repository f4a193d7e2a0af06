"""For Airflow 3. A retry resumes from the last finished stage."""

from datetime import UTC, datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

# A run that is triggered by hand or by an asset may have no logical date, and then it has no `ds` either.
YESTERDAY = "{{ macros.ds_add((dag_run.logical_date or dag_run.run_after) | ds, -1) }}"

with DAG("bigtx_daily_log", schedule="30 2 * * *", start_date=datetime(2026, 1, 1, tzinfo=UTC), max_active_runs=1):
    BashOperator(
        task_id="job",
        bash_command=f"bigtx job /srv/bigtx/daily-log.toml --date {YESTERDAY}",
        retries=2,
    )
