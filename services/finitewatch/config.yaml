# Every setting of `finitewatch serve --config`, at its default except data_dir. All are optional.
# Relative paths start from this file's folder. `finitewatch check --config` validates it.
# SIGHUP reloads it. Only a restart can change role, workers, listen, http, data_dir, the journal's
# backend, jetstream, and whether keys and TLS are used.

# In a cluster: collector, worker or all. See docs/reference/cluster.md.
role: all
# Processes that share the jobs, up to 64, for a journal in files. Each can use one core.
workers: 1
# Where jobs connect: tcp://HOST:PORT or ipc://PATH. Port 0 takes any free one.
listen: tcp://127.0.0.1:19410
# Where /metrics and the API are served.
http: 127.0.0.1:19411
# Where people reach the page, for the links in alerts. By default `http`, with this host's name
# in place of 0.0.0.0.
external_url: null
# Allows addresses other than loopback without the keys, TLS and token under `access`.
insecure: false
# The default is $XDG_STATE_HOME/finitewatch, or ~/.local/state/finitewatch.
data_dir: /var/lib/finitewatch
# Metric packs, or folders of them or of AMD's panels, on top of the built-in ones.
packs: []

journal:
  # files, in the data folder; or jetstream, for a cluster.
  backend: files
  # With this much not yet committed, the collector stops acknowledging.
  max_bytes: 4294967296
  # Limits both the unprocessed part of the journal and the messages that wait to enter it.
  # Jobs share each evenly.
  max_lag_bytes: 67108864
  # How often state and history are committed. After a crash, what came since is replayed.
  checkpoint_seconds: 60

# For `journal.backend: jetstream`. All collectors and workers need the same values.
jetstream:
  # Any of the NATS cluster's servers. tls://HOST:PORT asks for TLS, as any tls_ file does.
  servers: [nats://127.0.0.1:4222]
  # The prefix of the cluster's streams, buckets and subjects.
  name: finitewatch
  # The most workers that can share the work. It is fixed at the first start.
  partitions: 8
  # Copies of each stream. It applies when a stream is created.
  replicas: 3
  # How long a worker may be silent before its partitions move. It is fixed at the first start.
  lease_seconds: 10
  # A user and its password, or a .creds file.
  user:
  password_file:
  credentials_file:
  # PEM files: the CA of the servers' certificates, and this client's certificate and key.
  tls_ca_file:
  tls_certificate_file:
  tls_key_file:

history:
  # `counters` stores no metrics, and `query` computes them. `invalid` keeps only those kernel and
  # tensor records that hold an invalid value or a fault.
  records: all
  # Kernel and tensor records.
  records_days: 14
  rooflines_days: 90
  # Quarantined values, incidents, jobs, and batches that were set aside.
  evidence_days: 400
  # Past this, or 70% of the file system, old files are deleted: records first, incidents last.
  max_bytes: 21474836480
  # How long a query through the daemon may run.
  query_seconds: 60

# Secrets are files. `finitewatch keygen` makes keys and tokens; see docs/reference/daemon.md.
access:
  # The daemon's secret key, and a file or a folder of the clients' public keys.
  key_file:
  client_keys:
  # PEM files, for HTTPS.
  tls_certificate_file:
  tls_key_file:
  # Every HTTP route but /-/healthy and /-/ready then needs this bearer token.
  token_file:

log:
  # json, text, or auto: text on a terminal, and else JSON.
  format: auto
  level: info

jobs:
  # Past this the job that has been idle longest is forgotten. If all are running, a new job
  # is refused.
  max_jobs: 10000
  # Sending processes whose batches are remembered, to recognise resends.
  max_senders: 100000
  # A sender is silent after this long without a message. Clients send a heartbeat every 10 seconds.
  silent_after_seconds: 120
  # How long a job's series and roofline are served after its last sender ends or goes silent.
  expire_after_seconds: 900

incidents:
  # Training has diverged after this many non-finite losses in a row.
  bad_losses: 5
  # It has also diverged after this many steps in a row were skipped for non-finite gradients.
  skipped_steps: 25
  # It has also diverged with a loss scale under this.
  min_loss_scale: 1
  # A burst is this many records with NaN or Inf within this time.
  burst_records: 10
  burst_seconds: 60
  # In a burst, the odds of NaN or Inf must also be this many times the series' earlier odds.
  burst_rise: 4
  # `status` and `explain` warn of a tensor that would overflow if it grew this many times.
  low_headroom: 4
  # A rank is a straggler if it steadily takes this many times as long as its peers, or longer.
  straggler_ratio: 1.1
  # How long incidents and their series outlive a job that has expired.
  keep_seconds: 3600
  # Past this a job's oldest warning is forgotten, or else its oldest critical incident.
  max_per_job: 20
  # Counters, metrics, observed tensors and buffers that hold NaN or Inf on purpose. They are
  # counted, and open no incident. Patterns are shell globs, and job_id is "*" if left out:
  #   [{name: "aux_*"}, {name: stats.running_max, job_id: "sweep-*"}]
  expected: []

# Caps on the series that have a job_id label. The rest add up under "other".
series:
  max_total: 50000
  max_per_job: 5000

roofline:
  # How often a job with new records gets a snapshot in the data folder.
  interval_seconds: 30
  # Rooflines and metric values cover between half of this and all of it.
  window_seconds: 600
  # Kernels with sums of their own in each half of a window: in all, and in one job.
  # AMD's panels have thousands of sums for each kernel, so using them lowers max_kernels.
  max_kernels: 200000
  max_kernels_per_job: 10000
  # Dated snapshots kept for each job, beside latest.json and latest.svg.
  keep_per_job: 20
  # Past this size or number, the jobs that were written longest ago are removed from the folder.
  max_bytes: 1073741824
  max_jobs: 1000

records:
  # Memory for the latest records of all jobs: half for clean ones, half for quarantined values.
  # Under heavy load the latest pass may add another 50%.
  recent_bytes: 67108864
