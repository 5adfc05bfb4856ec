"""Prometheus's own tool runs each rule on a healthy history, and on one that should raise it."""

import json
import re
import subprocess
from pathlib import Path

from tests.servers import require_program

RULES = Path(__file__).parents[2] / "deploy/alerts.yml"
MINUTES = 40


def steady(value):
    return f"{value}x{MINUTES}"


def rising(start, step):
    return f"{start}{step:+}x{MINUTES}"


HEALTHY = {
    "up{": steady(1),
    "plait_unreadable_jobs{": steady(0),
    "plait_ready{": steady(1),
    'plait_server_up{server="a",': steady(1),
    'plait_problems{layer="replicas",': steady(0),
    'plait_scrape_ok{part="groups",': steady(1),
    'plait_server_free_bytes{server="a",': rising(100_000, -1),
    'plait_server_stored_bytes{server="a",': steady(100_000),
    'plait_append_duration_seconds_bucket{le="0.1",': rising(0, 100),
    'plait_append_duration_seconds_bucket{le="1",': rising(0, 100),
    'plait_append_duration_seconds_bucket{le="+Inf",': rising(0, 100),
    'plait_group_lag_records{group="g",topic="t",': rising(50_000, -1),
    'plait_group_members{group="g",': steady(1),
    'plait_job_state{stream_job="j",state="failed",': steady(0),
    'plait_job_predicted_recovery_seconds{stream_job="j",': steady(1),
    'plait_job_recovery_target_seconds{stream_job="j",': steady(2),
}
# The series that goes wrong, its values, and the alerts that must then fire.
FAULTS = [
    ("up{", steady(1), []),
    ("up{", steady(0), ["NoServerAnswers", "MetricsIncomplete"]),
    ("up{", "1 stale", ["NoServerAnswers"]),  # service discovery has dropped every server
    ("plait_ready", steady(0), ["AppendsStopped"]),
    ("plait_server_up", steady(0), ["ServerDown"]),
    ("plait_problems", steady(1), ["NeedsCare"]),
    ("plait_unreadable", steady(1), ["MetricsIncomplete"]),
    ("plait_scrape_ok", steady(0), ["MetricsIncomplete"]),
    ("plait_server_free", steady(1000), ["DiskFilling"]),
    ("plait_server_free", rising(100_000, -1000), ["DiskFilling"]),
    ('plait_append_duration_seconds_bucket{le="0.1"', rising(0, 50), ["AppendsSlow"]),
    ("plait_group_lag", rising(50_000, 1), ["GroupFallingBehind"]),
    ("plait_job_state", steady(1), ["StreamJobFailed"]),
    ("plait_job_predicted", steady(3), ["StreamJobRecoversSlowly"]),
]


def case(faulty, values, alerts):
    series = [
        {
            "series": f'{name}job="plait",instance="i"}}',
            "values": values if name.startswith(faulty) else usual,
        }
        for name, usual in HEALTHY.items()
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="Plait{name}"}}', "value": 1} for name in alerts],
    }
    return {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}


def test_each_alert_fires_for_its_fault_and_no_other(tmp_path):
    suite = {"rule_files": [str(RULES)], "tests": [case(*fault) for fault in FAULTS]}
    (tmp_path / "suite.yml").write_text(json.dumps(suite))
    command = [require_program("promtool"), "test", "rules", tmp_path / "suite.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    tested = {name for *_, alerts in FAULTS for name in alerts}
    assert tested == set(re.findall(r"alert: Plait(\w+)", RULES.read_text()))
