# promtool test rules rules.test.yml
#
# Each alert fires, stays quiet and resolves. The clock starts at 0.

rule_files: [rules.yml]
evaluation_interval: 15s

tests:
  - name: a divergence pages with its origin, and resolves after its job has ended
    interval: 1m
    input_series:
      - series: finitewatch_incident_last_timestamp_seconds{instance="a", job_id="7", incident_id="i", severity="critical", reason="divergence"}
        values: _x10 600+60x2 720x30
      - series: finitewatch_incident_info{instance="a", job_id="7", incident_id="i", state="open", certain="true", node="n1", summary="On rank 1."}
        values: _x10 1x2 stale
      - series: finitewatch_incident_info{instance="a", job_id="7", incident_id="i", state="job_ended", certain="true", node="n1", summary="On rank 1."}
        values: _x13 1x30
    alert_rule_test:
      - {eval_time: 9m, alertname: FinitewatchTrainingDiverged}
      - eval_time: 10m
        alertname: FinitewatchTrainingDiverged
        exp_alerts: &diverged
          - exp_labels: {job_id: "7", incident_id: i, severity: critical}
            exp_annotations:
              summary: "Job 7: On rank 1."
              description: &explain "`finitewatch explain 7` says how it spread, and what to do."
              runbook: docs/alerts.md#finitewatchtrainingdiverged
              runbook_url: docs/alerts.md#finitewatchtrainingdiverged
              job_url: "?job=7"
              node: n1
      - {eval_time: 10m, alertname: FinitewatchNaNBurst}
      - {eval_time: 12m, alertname: FinitewatchIncidentWarning}
      - {eval_time: 16m, alertname: FinitewatchTrainingDiverged, exp_alerts: *diverged}
      - {eval_time: 18m, alertname: FinitewatchTrainingDiverged}

  - name: an uncertain origin waits for late ranks, and a new origin or daemon is the same alert
    interval: 15s
    input_series:
      - series: finitewatch_incident_last_timestamp_seconds{instance="a", job_id="7", incident_id="i", severity="critical", reason="divergence"}
        values: _x4 60x4 stale
      - series: finitewatch_incident_info{instance="a", job_id="7", incident_id="i", state="open", certain="false", node="n1", summary="On rank 0."}
        values: _x4 1 stale
      - series: finitewatch_incident_info{instance="a", job_id="7", incident_id="i", state="open", certain="true", node="n1", summary="On rank 1."}
        values: _x5 1x3 stale
      - series: finitewatch_incident_last_timestamp_seconds{instance="b", job_id="7", incident_id="i", severity="critical", reason="divergence"}
        values: _x8 60x10
      - series: finitewatch_incident_info{instance="b", job_id="7", incident_id="i", state="open", certain="true", node="n1", summary="On rank 1."}
        values: _x8 1x10
    alert_rule_test:
      - {eval_time: 60s, alertname: FinitewatchTrainingDiverged}
      - {eval_time: 75s, alertname: FinitewatchTrainingDiverged, exp_alerts: *diverged}
      - {eval_time: 120s, alertname: FinitewatchTrainingDiverged, exp_alerts: *diverged}
      - {eval_time: 240s, alertname: FinitewatchTrainingDiverged, exp_alerts: *diverged}

  - name: an open incident fires on through its daemon's outage, but not for ever
    interval: 1m
    input_series:
      - series: finitewatch_incident_last_timestamp_seconds{job_id="7", incident_id="i", severity="critical", reason="divergence"}
        values: 0x10 stale
      - series: finitewatch_incident_info{job_id="7", incident_id="i", state="open", certain="true", node="n1", summary="On rank 1."}
        values: 1x10 stale
    alert_rule_test:
      - {eval_time: 9m, alertname: FinitewatchTrainingDiverged, exp_alerts: *diverged}
      - {eval_time: 35m, alertname: FinitewatchTrainingDiverged, exp_alerts: *diverged}
      - {eval_time: 45m, alertname: FinitewatchTrainingDiverged}

  - name: a burst that is scraped once pages though its origin stays uncertain
    interval: 1m
    input_series:
      - series: finitewatch_incident_last_timestamp_seconds{job_id="7", incident_id="i", severity="critical", reason="burst"}
        values: _x10 590 stale
      - series: finitewatch_incident_info{job_id="7", incident_id="i", state="job_ended", certain="false", node="n1", summary="On node n."}
        values: _x10 1 stale
    alert_rule_test:
      - {eval_time: 10m15s, alertname: FinitewatchNaNBurst}
      - eval_time: 11m30s
        alertname: FinitewatchNaNBurst
        exp_alerts: &burst
          - exp_labels: {job_id: "7", incident_id: i, severity: critical}
            exp_annotations:
              summary: "Job 7: On node n."
              description: *explain
              runbook: docs/alerts.md#finitewatchnanburst
              runbook_url: docs/alerts.md#finitewatchnanburst
              job_url: "?job=7"
              node: n1
      - {eval_time: 11m30s, alertname: FinitewatchTrainingDiverged}
      - {eval_time: 16m, alertname: FinitewatchNaNBurst}

  - name: a burst just before a long outage pages after it, and not again after the next
    interval: 1m
    input_series:
      - series: finitewatch_incident_last_timestamp_seconds{job_id="7", incident_id="i", severity="critical", reason="burst"}
        values: _x30 10x10 stale _x20 10x10
      - series: finitewatch_incident_info{job_id="7", incident_id="i", state="job_ended", certain="true", node="n1", summary="On node n."}
        values: _x30 1x10 stale _x20 1x10
    alert_rule_test:
      - {eval_time: 30m, alertname: FinitewatchNaNBurst, exp_alerts: *burst}
      - {eval_time: 36m, alertname: FinitewatchNaNBurst}
      - {eval_time: 63m, alertname: FinitewatchNaNBurst}

  - name: a warning is a ticket until it resolves or becomes critical
    interval: 1m
    input_series:
      - series: finitewatch_incident_last_timestamp_seconds{job_id="7", incident_id="i", severity="warning", reason="burst"}
        values: _ 60x20
      - series: finitewatch_incident_info{job_id="7", incident_id="i", state="recovered", certain="true", node="n1", summary="A few."}
        values: _ 1x20
      - series: finitewatch_incident_last_timestamp_seconds{job_id="8", incident_id="j", severity="warning", reason="burst"}
        values: _ 60 stale
      - series: finitewatch_incident_last_timestamp_seconds{job_id="8", incident_id="j", severity="critical", reason="divergence"}
        values: _x2 120x20
    alert_rule_test:
      - {eval_time: 90s, alertname: FinitewatchIncidentWarning}
      - eval_time: 3m
        alertname: FinitewatchIncidentWarning
        exp_alerts:
          - exp_labels: {job_id: "7", incident_id: i, severity: warning}
            exp_annotations:
              summary: "Job 7: A few."
              description: *explain
              runbook: docs/alerts.md#finitewatchincidentwarning
              runbook_url: docs/alerts.md#finitewatchincidentwarning
              job_url: "?job=7"
              node: n1
      - {eval_time: 3m, alertname: FinitewatchNaNBurst}
      - {eval_time: 7m, alertname: FinitewatchIncidentWarning}

  - name: low headroom counts in float16, while the job runs
    interval: 1m
    input_series:
      - {series: 'finitewatch_headroom_ratio{job_id="7", dtype="float16"}', values: 90x4 1.5x20}
      - {series: 'finitewatch_job_info{job_id="7", state="ended"}', values: _x15 1x10}
      - {series: 'finitewatch_headroom_ratio{job_id="8", dtype="float32"}', values: 2x30}
      - {series: 'finitewatch_headroom_ratio{job_id="9", dtype="float16"}', values: 40x30}
    alert_rule_test:
      - {eval_time: 8m, alertname: FinitewatchLowHeadroom}
      - eval_time: 11m
        alertname: FinitewatchLowHeadroom
        exp_alerts:
          - exp_labels: {job_id: "7", severity: warning}
            exp_annotations:
              summary: "Job 7: a float16 tensor overflows if it grows 1.5 times."
              description: "`finitewatch explain 7` names the tensor."
              runbook: docs/alerts.md#finitewatchlowheadroom
              runbook_url: docs/alerts.md#finitewatchlowheadroom
              job_url: "?job=7"
      - {eval_time: 16m, alertname: FinitewatchLowHeadroom}

  - name: growth warns while the job runs and has not diverged
    interval: 1m
    input_series:
      - {series: 'finitewatch_growth_ratio{job_id="7", module="blocks.3", tensor="output"}', values: _x2 12.5x20}
      - {series: 'finitewatch_job_info{job_id="7", state="running", severity="critical"}', values: _x10 1x10}
      - {series: 'finitewatch_growth_ratio{job_id="8", tensor="gradient norm"}', values: 30x20}
      - {series: 'finitewatch_job_info{job_id="8", state="ended"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: FinitewatchMagnitudeGrowing}
      - eval_time: 3m
        alertname: FinitewatchMagnitudeGrowing
        exp_alerts:
          - exp_labels: {job_id: "7", module: blocks.3, tensor: output, severity: warning}
            exp_annotations:
              summary: "Job 7: the output in blocks.3 is 12.5 times its own past, and still finite."
              description: "`finitewatch explain 7` gives the trend."
              runbook: docs/alerts.md#finitewatchmagnitudegrowing
              runbook_url: docs/alerts.md#finitewatchmagnitudegrowing
              job_url: "?job=7"
      - {eval_time: 12m, alertname: FinitewatchMagnitudeGrowing}

  - name: a straggler warns after ten minutes, and only while its job runs
    interval: 1m
    input_series:
      - {series: 'finitewatch_straggler_ratio{job_id="7", rank="5", node="n1", measure="steps"}', values: 1.21x20}
      - {series: 'finitewatch_straggler_ratio{job_id="7", rank="6", node="n2", measure="steps"}', values: 1.12x20}
      - {series: 'finitewatch_job_info{job_id="7", state="ended", severity="ok"}', values: _x14 1x6}
    alert_rule_test:
      - {eval_time: 9m, alertname: FinitewatchStraggler}
      - eval_time: 12m
        alertname: FinitewatchStraggler
        exp_alerts:
          - exp_labels: {job_id: "7", severity: warning}
            exp_annotations:
              summary: "Job 7: rank 5 on n1 takes 1.21 times as long as its peers for the same work."
              description: "`finitewatch explain 7` lists the slow ranks."
              runbook: docs/alerts.md#finitewatchstraggler
              runbook_url: docs/alerts.md#finitewatchstraggler
              job_url: "?job=7"
      - {eval_time: 16m, alertname: FinitewatchStraggler}

  - name: a suspect GPU warns once, with all its reasons
    interval: 1m
    input_series:
      - {series: 'finitewatch_gpu_suspect{node="n1", gpu_uuid="GPU-a", reason="xid_79"}', values: _ 1x5}
      - {series: 'finitewatch_gpu_suspect{node="n1", gpu_uuid="GPU-a", reason="lost"}', values: _ 1x5}
    alert_rule_test:
      - {eval_time: 30s, alertname: FinitewatchGpuSuspect}
      - eval_time: 2m
        alertname: FinitewatchGpuSuspect
        exp_alerts:
          - exp_labels: {node: n1, gpu_uuid: GPU-a, severity: warning}
            exp_annotations:
              summary: "GPU-a on n1 is suspect: lost xid_79."
              runbook: docs/alerts.md#finitewatchgpususpect
              runbook_url: docs/alerts.md#finitewatchgpususpect
      - {eval_time: 18m, alertname: FinitewatchGpuSuspect}

  - name: a silent rank is named
    interval: 1m
    input_series:
      - {series: 'finitewatch_silent_senders{job_id="7", node="n3", rank="12"}', values: _x2 2x4 stale}
    alert_rule_test:
      - {eval_time: 2m30s, alertname: FinitewatchRankSilent}
      - eval_time: 4m
        alertname: FinitewatchRankSilent
        exp_alerts:
          - exp_labels: {job_id: "7", severity: warning}
            exp_annotations:
              summary: "Job 7: 2 of its processes stopped without a goodbye, first rank 12 on n3."
              runbook: docs/alerts.md#finitewatchranksilent
              runbook_url: docs/alerts.md#finitewatchranksilent
              job_url: "?job=7"
      - {eval_time: 8m, alertname: FinitewatchRankSilent}

  - name: drops count when their series is born above 0, and when it grows
    interval: 1m
    input_series:
      - {series: 'finitewatch_dropped_records_total{job_id="7", node="n1"}', values: _x5 500x14 1000x20}
      - {series: 'finitewatch_dropped_records_total{job_id="8", node="n1"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 4m, alertname: FinitewatchRecordsDropped}
      - eval_time: 6m
        alertname: FinitewatchRecordsDropped
        exp_alerts: &dropped
          - exp_labels: {job_id: "7", severity: warning}
            exp_annotations:
              summary: Job 7 dropped 500 records in ten minutes, most of all on n1.
              runbook: docs/alerts.md#finitewatchrecordsdropped
              runbook_url: docs/alerts.md#finitewatchrecordsdropped
              job_url: "?job=7"
      - {eval_time: 17m, alertname: FinitewatchRecordsDropped}
      - {eval_time: 22m, alertname: FinitewatchRecordsDropped, exp_alerts: *dropped}
      - {eval_time: 32m, alertname: FinitewatchRecordsDropped}

  - name: a daemon is down under any job name, and a restart or another exporter is not
    interval: 1m
    input_series:
      - {series: 'up{job="gpus", instance="a"}', values: 1x2 0 1x2 0x8 1x5}
      - {series: 'finitewatch_build_info{job="gpus", instance="a"}', values: 1x2 stale 1x2 stale _x8 1x5}
      - {series: 'up{job="node", instance="a"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: FinitewatchDaemonDown}
      - eval_time: 13m
        alertname: FinitewatchDaemonDown
        exp_alerts:
          - exp_labels: {job: gpus, instance: a, severity: critical}
            exp_annotations:
              summary: finitewatch at a does not answer, so no NaN pages.
              runbook: docs/alerts.md#finitewatchdaemondown
              runbook_url: docs/alerts.md#finitewatchdaemondown
              description: Jobs continue. Read the daemon's log and start it. The runbook opens only while a daemon runs.
      - {eval_time: 17m, alertname: FinitewatchDaemonDown}

  - name: a daemon whose target is gone is down until another takes its place
    interval: 1m
    input_series:
      - {series: 'up{job="finitewatch", instance="a"}', values: 1x2 stale}
      - {series: 'finitewatch_build_info{job="finitewatch", instance="a"}', values: 1x2 stale}
      - {series: 'up{job="finitewatch", instance="b"}', values: _x12 1x5}
    alert_rule_test:
      - eval_time: 9m
        alertname: FinitewatchDaemonDown
        exp_alerts:
          - exp_labels: {job: finitewatch, severity: critical}
            exp_annotations:
              summary: finitewatch at finitewatch does not answer, so no NaN pages.
              runbook: docs/alerts.md#finitewatchdaemondown
              runbook_url: docs/alerts.md#finitewatchdaemondown
              description: Jobs continue. Read the daemon's log and start it. The runbook opens only while a daemon runs.
      - {eval_time: 13m, alertname: FinitewatchDaemonDown}

  - name: a daemon is behind when its stages stall, or messages keep waiting
    interval: 1m
    input_series:
      - {series: 'finitewatch_ready{instance="a"}', values: 1x40}
      - {series: 'finitewatch_processed_timestamp_seconds{instance="a"}', values: 0+60x4 240x9 900+60x25}
      - {series: 'finitewatch_waiting_bytes{instance="a"}', values: 0x19 9000x9 0x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: FinitewatchDaemonBehind}
      - eval_time: 12m
        alertname: FinitewatchDaemonBehind
        exp_alerts: &behind
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: finitewatch at a is behind its jobs, so pages may come late.
              runbook: docs/alerts.md#finitewatchdaemonbehind
              runbook_url: docs/alerts.md#finitewatchdaemonbehind
      - {eval_time: 16m, alertname: FinitewatchDaemonBehind}
      - {eval_time: 28m, alertname: FinitewatchDaemonBehind, exp_alerts: *behind}
      - {eval_time: 31m, alertname: FinitewatchDaemonBehind}

  - name: a partition moves, counts once, and then has no worker
    interval: 1m
    input_series:
      - {series: 'finitewatch_build_info{job="f", instance="collector"}', values: 1x50}
      - {series: 'finitewatch_ready{job="f", instance="collector"}', values: 1x50}
      - {series: 'finitewatch_ready{job="f", instance="a", partition="0"}', values: 1x20 stale}
      - {series: 'finitewatch_ready{job="f", instance="b", partition="0"}', values: _x20 1x10 stale _x7 1x10}
      - {series: 'finitewatch_dropped_records_total{instance="a", job_id="7", node="n"}', values: 5x20 stale}
      - {series: 'finitewatch_dropped_records_total{instance="b", job_id="7", node="n"}', values: _x20 5x10}
      - {series: 'finitewatch_invalid_values_total{instance="a", job_id="7", metric="m"}', values: 5x20 stale}
      - {series: 'finitewatch_invalid_values_total{instance="b", job_id="7", metric="m"}', values: _x20 5x10}
    promql_expr_test:
      - {eval_time: 20m30s, expr: "job_id_node_kind_cause:finitewatch_invalid_values:increase1m > 0"}
    alert_rule_test:
      - {eval_time: 20m30s, alertname: FinitewatchRecordsDropped}
      - {eval_time: 35m, alertname: FinitewatchPartitionsUnheld}
      - eval_time: 37m
        alertname: FinitewatchPartitionsUnheld
        exp_alerts:
          - exp_labels: {job: f, severity: critical}
            exp_annotations:
              summary: No worker of f serves 1 of its partitions, so their jobs' NaNs do not page.
              runbook: docs/alerts.md#finitewatchpartitionsunheld
              runbook_url: docs/alerts.md#finitewatchpartitionsunheld
      - {eval_time: 41m, alertname: FinitewatchPartitionsUnheld}

  - name: one daemon goes from two workers to one
    interval: 1m
    input_series:
      - {series: 'finitewatch_build_info{job="f"}', values: 1x30}
      - {series: 'finitewatch_workers{job="f"}', values: 2x10 1x19}
      - {series: 'finitewatch_ready{job="f", partition="1"}', values: 1x10 stale}
    alert_rule_test:
      - {eval_time: 25m, alertname: FinitewatchPartitionsUnheld}

  - name: a disk fills up, is full and is cleared
    interval: 1m
    input_series:
      - {series: 'finitewatch_disk_free_bytes{instance="a"}', values: 4294967296-53687091.2x70 99000000000x20}
      - {series: 'finitewatch_disk_free_bytes{instance="steady"}', values: 4294967296x90}
      - {series: 'finitewatch_ready{instance="a"}', values: 1x4 0 1x59 0x4 1x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: FinitewatchDiskFillingUp}
      - eval_time: 40m
        alertname: FinitewatchDiskFillingUp
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: finitewatch at a has 2GiB of disk left, which at this rate lasts less than six hours.
              runbook: docs/alerts.md#finitewatchdiskfillingup
              runbook_url: docs/alerts.md#finitewatchdiskfillingup
      - {eval_time: 72m, alertname: FinitewatchDiskFillingUp}
      - {eval_time: 5m45s, alertname: FinitewatchDiskFull}
      - eval_time: 69m
        alertname: FinitewatchDiskFull
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: finitewatch at a cannot write its journal or data folder, so no NaN pages.
              runbook: docs/alerts.md#finitewatchdiskfull
              runbook_url: docs/alerts.md#finitewatchdiskfull
      - {eval_time: 72m, alertname: FinitewatchDiskFull}

  - name: records that were not processed, and a reload that failed
    interval: 1m
    input_series:
      - {series: 'finitewatch_records_total{instance="a", outcome="processed"}', values: 0+100x30}
      - {series: 'finitewatch_records_total{instance="a", outcome="lost"}', values: 0x11 40x20}
      - {series: 'finitewatch_config_last_reload_successful{instance="a"}', values: 1x2 0x9 1x10}
    alert_rule_test:
      - {eval_time: 11m, alertname: FinitewatchRecordsNotProcessed}
      - eval_time: 13m
        alertname: FinitewatchRecordsNotProcessed
        exp_alerts:
          - exp_labels: {instance: a, outcome: lost, severity: warning}
            exp_annotations:
              summary: finitewatch at a counted records as lost in the last ten minutes.
              runbook: docs/alerts.md#finitewatchrecordsnotprocessed
              runbook_url: docs/alerts.md#finitewatchrecordsnotprocessed
      - {eval_time: 23m, alertname: FinitewatchRecordsNotProcessed}
      - {eval_time: 5m, alertname: FinitewatchReloadFailed}
      - eval_time: 9m
        alertname: FinitewatchReloadFailed
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: finitewatch at a refused its new config, and would not start with it.
              runbook: docs/alerts.md#finitewatchreloadfailed
              runbook_url: docs/alerts.md#finitewatchreloadfailed
      - {eval_time: 14m, alertname: FinitewatchReloadFailed}

  - name: the dashboards' counts take in a new series, and no spike comes of a gap
    interval: 1m
    input_series:
      - series: finitewatch_invalid_values_total{job_id="7", node="n", metric="m", kind="nan", cause="input"}
        values: _x2 500x1 520 stale _x3 520x3
      - {series: 'finitewatch_incident_info{job_id="7", gpu_uuid="G", node="n", certain="true", phase="forward"}', values: 1 stale}
      - {series: 'finitewatch_incident_info{job_id="8", gpu_uuid="G", node="pod", certain="true"}', values: _x5 1 stale}
      - {series: 'finitewatch_incident_info{job_id="9", gpu_uuid="G", node="n", certain="true", phase="input"}', values: 1x9}
    promql_expr_test:
      - {expr: &added "sum(job_id_node_kind_cause:finitewatch_invalid_values:increase1m)", eval_time: 2m, exp_samples: [{value: 500}]}
      - {expr: *added, eval_time: 3m, exp_samples: [{value: 0}]}
      - {expr: *added, eval_time: 4m, exp_samples: [{value: 20}]}
      - {expr: *added, eval_time: 9m, exp_samples: [{value: 0}]}
      - {expr: "max(gpu_uuid_node:finitewatch_origin_jobs:count7d)", eval_time: 12m, exp_samples: [{value: 2}]}
