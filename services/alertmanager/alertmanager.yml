# One page for each incident. Merge the routes and inhibit rules into your own Alertmanager, and
# replace the two webhooks with your pager and your chat or ticket system.

templates:
  - finitewatch.tmpl

route:
  receiver: ticket
  group_by: [alertname, job_id, incident_id, instance]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    # Nothing else can join an incident's group, so there is nothing to wait for.
    - matchers: ['alertname=~"Finitewatch.*"', 'severity="critical"', 'incident_id!=""']
      receiver: page
      group_wait: 1s
      group_interval: 30s
      # As long as Alertmanager's --data.retention allows, which is 5 days by default.
      repeat_interval: 5d
    - matchers: ['alertname=~"Finitewatch.*"', 'severity="critical"']
      receiver: page

inhibit_rules:
  # A job that has paged needs no ticket for what follows from it.
  - source_matchers: ['alertname=~"FinitewatchNaNBurst|FinitewatchTrainingDiverged"']
    target_matchers: ['alertname=~"Finitewatch.*"', 'severity="warning"']
    equal: [job_id]
  - source_matchers: ['alertname="FinitewatchDiskFull"']
    target_matchers: ['alertname=~"FinitewatchDiskFillingUp|FinitewatchDaemonBehind"']
    equal: [instance]

receivers:
  - name: page
    webhook_configs:
      - url: http://127.0.0.1:19412/page
        send_resolved: true
    # For a chat, remove the `#` before these lines and the last line. The file holds the webhook's URL.
    #slack_configs: &chat
    #  - api_url_file: /run/credentials/finitewatch-alertmanager.service/chat.url
    #    send_resolved: true
    #    title: '{{ template "finitewatch.title" . }}'
    #    title_link: '{{ .CommonAnnotations.job_url }}'
    #    text: '{{ template "finitewatch.text" . }}'
    #    fallback: '{{ template "finitewatch.title" . }}'
    #    mrkdwn_in: [pretext]  # not in the text, where a job's `*` and `_` must stay as they are
  - name: ticket
    webhook_configs:
      - url: http://127.0.0.1:19412/ticket
        send_resolved: true
    #slack_configs: *chat
