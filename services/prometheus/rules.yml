# finitewatch's alerts, and the recording rules behind them and the dashboards.
# docs/alerts.md has a runbook for each alert. `promtool test rules rules.test.yml` tests them.
#
# The daemon decides what counts as an incident; see `incidents` in its config.

groups:
  - name: finitewatch-incidents
    interval: 5s
    # An incident's alert has only the job and the incident as labels. With more labels it would
    # page again when a late rank corrects the origin, or when another daemon takes over the job.
    rules:
      # For the links in alerts. It is the daemon's `external_url`.
      - record: url:finitewatch_page_info:last
        expr: |
          max by (url) (finitewatch_page_info or on () last_over_time(finitewatch_page_info[1d]))

      - record: incident:finitewatch_last_evidence_seconds:max
        expr: |
          max by (job_id, incident_id, severity, reason) (
            max_over_time(finitewatch_incident_last_timestamp_seconds[5m])
          )

      # An incident is active
      #   1. for five minutes after its latest evidence,
      #   2. or after Prometheus first sees it, which is later if the daemon or Prometheus was down,
      #   3. while it is open,
      #   4. and, if it was open, for half an hour after its daemon stops answering.
      # None of this needs increase(), which misses a job that is gone before its first scrape.
      - record: incident:finitewatch_active:max
        expr: |
          incident:finitewatch_last_evidence_seconds:max > time() - 5 * 60
          or (
            incident:finitewatch_last_evidence_seconds:max > time() - 6 * 3600
            unless on (job_id, incident_id, severity)
            last_over_time(finitewatch_incident_last_timestamp_seconds[6h] offset 5m)
          )
          or (
            incident:finitewatch_last_evidence_seconds:max
            and on (job_id, incident_id) finitewatch_incident_info{state="open"}
          )
          or (
            incident:finitewatch_active:max
            and on (job_id, incident_id) last_over_time(finitewatch_incident_info{state="open"}[30m])
            unless on (job_id, incident_id) finitewatch_incident_info
          )

      # A page keeps the text that it was sent with. So an origin that is certain pages at once,
      # and any other waits half a minute for the ranks that may correct it.
      - record: incident:finitewatch_due:max
        expr: |
          incident:finitewatch_active:max
          and on (job_id, incident_id) (
            last_over_time(finitewatch_incident_info{certain="true"}[1h])
            or last_over_time(finitewatch_incident_last_timestamp_seconds[1h] offset 30s)
          )

      - alert: FinitewatchTrainingDiverged
        expr: max by (job_id, incident_id) (incident:finitewatch_due:max{severity="critical", reason="divergence"})
        labels:
          severity: critical
        annotations:
          # The current origin. If the daemon is down, the origin that was served longest.
          summary: &origin >-
            Job {{ $labels.job_id }}:
            {{ $info := printf "finitewatch_incident_info{incident_id=%q}" $labels.incident_id -}}
            {{ with printf "topk(1, %s * 1e9 or count_over_time(%s[1h]))" $info $info | query -}}
            {{ . | first | label "summary" }}
            {{- else }}incident {{ $labels.incident_id }}.{{ end }}
          # People paste this into a shell, so it never holds an id that a shell would interpret.
          description: &explain >-
            `finitewatch explain {{ if match "^\\w[\\w.:/@+-]*$" $labels.job_id }}{{ $labels.job_id }}{{ else }}JOB{{ end }}`
            says how it spread, and what to do.
          runbook: docs/alerts.md#finitewatchtrainingdiverged
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchtrainingdiverged
          # With several daemons, the page is that of the one that has the job.
          job_url: &job_url >-
            {{ $own := printf "finitewatch_page_info and on (instance) {__name__=~'finitewatch_(job|incident)_info', job_id=%q}" $labels.job_id -}}
            {{ with printf "(%s) or on () url:finitewatch_page_info:last" $own | query }}{{ . | first | label "url" }}/{{ end -}}
            ?job={{ $labels.job_id | urlquery }}
          node: &node >-
            {{ $info := printf "finitewatch_incident_info{incident_id=%q}" $labels.incident_id -}}
            {{ with printf "topk(1, %s * 1e9 or count_over_time(%s[1h]))" $info $info | query -}}
            {{ . | first | label "node" }}{{ end }}

      - alert: FinitewatchNaNBurst
        expr: max by (job_id, incident_id) (incident:finitewatch_due:max{severity="critical", reason="burst"})
        labels:
          severity: critical
        annotations:
          summary: *origin
          description: *explain
          runbook: docs/alerts.md#finitewatchnanburst
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchnanburst
          job_url: *job_url
          node: *node

      - alert: FinitewatchIncidentWarning
        expr: |
          max by (job_id, incident_id) (incident:finitewatch_due:max{severity="warning"})
          unless on (job_id, incident_id)
          last_over_time(finitewatch_incident_last_timestamp_seconds{severity="critical"}[1h])
        for: 1m  # most warnings that become critical have done so by then
        labels:
          severity: warning
        annotations:
          summary: *origin
          description: *explain
          runbook: docs/alerts.md#finitewatchincidentwarning
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchincidentwarning
          job_url: *job_url
          node: *node

  - name: finitewatch-jobs
    interval: 15s
    rules:
      - alert: FinitewatchLowHeadroom
        expr: |
          min by (job_id) (finitewatch_headroom_ratio{dtype="float16"}) < 4
          unless on (job_id) finitewatch_job_info{state!="running"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_id }}: a float16 tensor overflows if it grows {{ $value | printf "%.2g" }} times.
          description: >-
            `finitewatch explain {{ if match "^\\w[\\w.:/@+-]*$" $labels.job_id }}{{ $labels.job_id }}{{ else }}JOB{{ end }}`
            names the tensor.
          runbook: docs/alerts.md#finitewatchlowheadroom
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchlowheadroom
          job_url: *job_url

      - alert: FinitewatchMagnitudeGrowing
        expr: |
          max by (job_id, module, tensor) (finitewatch_growth_ratio)
          unless on (job_id) finitewatch_job_info{state!="running"}
          unless on (job_id) finitewatch_job_info{severity="critical"}
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_id }}: the {{ $labels.tensor }}{{ with $labels.module }} in {{ . }}{{ end }} is
            {{ $value | printf "%.3g" }} times its own past, and still finite.
          description: >-
            `finitewatch explain {{ if match "^\\w[\\w.:/@+-]*$" $labels.job_id }}{{ $labels.job_id }}{{ else }}JOB{{ end }}`
            gives the trend.
          runbook: docs/alerts.md#finitewatchmagnitudegrowing
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchmagnitudegrowing
          job_url: *job_url

      - alert: FinitewatchStraggler
        expr: |
          max by (job_id) (finitewatch_straggler_ratio)
          unless on (job_id) finitewatch_job_info{state!="running"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_id }}:
            {{ with printf "topk(1, finitewatch_straggler_ratio{job_id=%q})" $labels.job_id | query -}}
            {{ with . | first | label "rank" }}rank {{ . }}{{ else }}a GPU{{ end }} on {{ . | first | label "node" }}
            {{- else }}a rank{{ end }} takes {{ $value | printf "%.3g" }} times as long as its peers for the same work.
          description: >-
            `finitewatch explain {{ if match "^\\w[\\w.:/@+-]*$" $labels.job_id }}{{ $labels.job_id }}{{ else }}JOB{{ end }}`
            lists the slow ranks.
          runbook: docs/alerts.md#finitewatchstraggler
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchstraggler
          job_url: *job_url

      - alert: FinitewatchGpuSuspect
        expr: max by (node, gpu_uuid) (max_over_time(finitewatch_gpu_suspect[10m]))
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.gpu_uuid }} on {{ $labels.node }} is suspect:
            {{- range printf "max by (reason) (max_over_time(finitewatch_gpu_suspect{gpu_uuid=%q}[10m]))" $labels.gpu_uuid | query | sortByLabel "reason" }} {{ .Labels.reason }}{{ end }}.
          runbook: docs/alerts.md#finitewatchgpususpect
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchgpususpect

      - alert: FinitewatchRankSilent
        expr: max by (job_id) (finitewatch_silent_senders) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_id }}: {{ $value }} of its processes stopped without a goodbye
            {{- with printf "finitewatch_silent_senders{job_id=%q}" $labels.job_id | query }}, first
            {{ with . | first | label "rank" }}rank {{ . }} {{ end }}on {{ . | first | label "node" }}
            {{- end }}.
          runbook: docs/alerts.md#finitewatchranksilent
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchranksilent
          job_url: *job_url

      # Not a sum: when a partition moves, two workers can have its series until the next scrape.
      - record: job_id_node:finitewatch_dropped_records:sum
        expr: max by (job_id, node) (finitewatch_dropped_records_total > 0)

      - alert: FinitewatchRecordsDropped
        # The second half is for a counter whose first sample is above 0.
        expr: |
          sum by (job_id) (
            job_id_node:finitewatch_dropped_records:sum
              - last_over_time(job_id_node:finitewatch_dropped_records:sum[6h] offset 10m) > 0
            or job_id_node:finitewatch_dropped_records:sum
              unless last_over_time(job_id_node:finitewatch_dropped_records:sum[6h] offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_id }} dropped {{ $value | humanize }} records in ten minutes
            {{- with printf "topk(1, job_id_node:finitewatch_dropped_records:sum{job_id=%q})" $labels.job_id | query }}, most
            of all on {{ . | first | label "node" }}{{ end }}.
          runbook: docs/alerts.md#finitewatchrecordsdropped
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchrecordsdropped
          job_url: *job_url

  - name: finitewatch-daemon
    interval: 15s
    rules:
      - alert: FinitewatchDaemonDown
        # A target counts if its scrape job is named finitewatch, or if it served our series in the
        # last day. The second line is for a scrape job with no target left, such as a lost pod.
        expr: |
          (up{job="finitewatch"} or up and on (job, instance) last_over_time(finitewatch_build_info[1d])) == 0
          or max by (job) (last_over_time(finitewatch_build_info[1d])) unless on (job) up
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: finitewatch at {{ or $labels.instance $labels.job }} does not answer, so no NaN pages.
          description: >-
            Jobs continue. Read the daemon's log and start it. The runbook opens only while a daemon runs.
          runbook: docs/alerts.md#finitewatchdaemondown
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchdaemondown

      - alert: FinitewatchPartitionsUnheld
        # A cluster's workers can all be gone from the targets while its collectors answer.
        # One daemon always serves all its jobs, even after it was given fewer workers.
        expr: |
          count by (job) (
            max by (job, partition) (last_over_time(finitewatch_ready{partition!=""}[1d]))
            unless on (job, partition) finitewatch_ready
          )
          and on (job) finitewatch_build_info
          unless on (job) finitewatch_workers
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            No worker of {{ $labels.job }} serves {{ $value }} of its partitions, so their jobs' NaNs do not page.
          runbook: docs/alerts.md#finitewatchpartitionsunheld
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchpartitionsunheld

      - alert: FinitewatchDaemonBehind
        expr: |
          time() - finitewatch_processed_timestamp_seconds > 60 and finitewatch_ready == 1
          or min_over_time(finitewatch_waiting_bytes[1m]) > 0 and finitewatch_ready == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: finitewatch at {{ $labels.instance }} is behind its jobs, so pages may come late.
          runbook: docs/alerts.md#finitewatchdaemonbehind
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchdaemonbehind

      - alert: FinitewatchDiskFull
        expr: finitewatch_ready == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: finitewatch at {{ $labels.instance }} cannot write its journal or data folder, so no NaN pages.
          runbook: docs/alerts.md#finitewatchdiskfull
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchdiskfull

      - alert: FinitewatchDiskFillingUp
        # The daemon stops taking records when 512 MiB are left.
        expr: |
          finitewatch_disk_free_bytes < 10 * 2^30
          and predict_linear(finitewatch_disk_free_bytes[1h], 6 * 3600) < 2^29
          and deriv(finitewatch_disk_free_bytes[1h]) < 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            finitewatch at {{ $labels.instance }} has {{ $value | humanize1024 }}B of disk left,
            which at this rate lasts less than six hours.
          runbook: docs/alerts.md#finitewatchdiskfillingup
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchdiskfillingup

      - alert: FinitewatchRecordsNotProcessed
        expr: increase(finitewatch_records_total{outcome=~"refused|set_aside|lost"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            finitewatch at {{ $labels.instance }} counted records as {{ $labels.outcome }} in the
            last ten minutes.
          runbook: docs/alerts.md#finitewatchrecordsnotprocessed
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchrecordsnotprocessed

      - alert: FinitewatchReloadFailed
        expr: finitewatch_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: finitewatch at {{ $labels.instance }} refused its new config, and would not start with it.
          runbook: docs/alerts.md#finitewatchreloadfailed
          runbook_url: >-
            {{ with query "url:finitewatch_page_info:last" }}{{ . | first | label "url" }}/{{ end }}docs/alerts.md#finitewatchreloadfailed

  - name: finitewatch-dashboards
    interval: 15s
    # The increase over the last minute. Unlike increase(), these rules count a first sample above
    # 0, which nearly all of these series have. `max` avoids counting twice what two workers serve.
    rules:
      - record: job_id_node_kind_cause:finitewatch_invalid_values:sum
        expr: |
          sum without (metric) (
            max by (job_id, node, metric, kind, cause) (finitewatch_invalid_values_total)
          )

      - record: job_id_node_kind_cause:finitewatch_invalid_values:increase1m
        expr: |
          clamp_min(
            job_id_node_kind_cause:finitewatch_invalid_values:sum
              - last_over_time(job_id_node_kind_cause:finitewatch_invalid_values:sum[15m] offset 1m),
            0
          )
          or job_id_node_kind_cause:finitewatch_invalid_values:sum

      - record: job_id_node_kind_phase:finitewatch_tensor_invalid_values:sum
        expr: max by (job_id, node, kind, phase) (finitewatch_tensor_invalid_values_total)

      - record: job_id_node_kind_phase:finitewatch_tensor_invalid_values:increase1m
        expr: |
          clamp_min(
            job_id_node_kind_phase:finitewatch_tensor_invalid_values:sum
              - last_over_time(job_id_node_kind_phase:finitewatch_tensor_invalid_values:sum[15m] offset 1m),
            0
          )
          or job_id_node_kind_phase:finitewatch_tensor_invalid_values:sum

      # The GPUs on which jobs' NaNs began. Bad input is left out, since no GPU causes it.
      # Unlike finitewatch_gpu_suspect, this counts the reruns of a job too.
      - record: gpu_uuid_node_job_id:finitewatch_origin:count
        expr: |
          count by (gpu_uuid, node, job_id) (
            finitewatch_incident_info{gpu_uuid!="", certain="true", phase!="input"}
          )

      # By the GPU alone: in a pod without NODE_NAME the node is the pod, and so differs for each job.
      - record: gpu_uuid_node:finitewatch_origin_jobs:count7d
        expr: |
          count by (gpu_uuid) (
            count by (gpu_uuid, job_id) (
              last_over_time(gpu_uuid_node_job_id:finitewatch_origin:count[7d])
            )
          )
          * on (gpu_uuid) group_left (node)
          topk by (gpu_uuid) (1,
            group by (gpu_uuid, node) (last_over_time(gpu_uuid_node_job_id:finitewatch_origin:count[7d]))
          )
