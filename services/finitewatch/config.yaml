# Every setting of `finitewatch serve --config`, at its default except data_dir. All are optional.
# Relative paths start from this file's folder. `finitewatch check --config` validates it.

# Where jobs connect: tcp://HOST:PORT or ipc://PATH. Port 0 takes any free one.
listen: tcp://127.0.0.1:19410
# Where /metrics and the API are served.
http: 127.0.0.1:19411
# Allows addresses other than loopback. There is no authentication or encryption.
insecure: false
# The default is $XDG_STATE_HOME/finitewatch, or ~/.local/state/finitewatch.
data_dir: /var/lib/finitewatch
# Metric packs, or folders of them or of AMD's panels, on top of the built-in ones.
packs: []

journal:
  # With this much not yet in a checkpoint, the collector stops acknowledging.
  max_bytes: 4294967296
  # How often the state is saved. After a crash, what came since is replayed.
  checkpoint_seconds: 60

jobs:
  # Past this the job that has been idle longest is forgotten. If all are running, a new job's
  # records are set aside.
  max_jobs: 10000
  # Sending processes whose batches are remembered, to recognise resends.
  max_senders: 100000
  # A sender not heard from for this long is silent. Clients send a heartbeat every 10 seconds.
  silent_after_seconds: 120
  # How long a job's series and roofline are served after its last sender ends or goes silent.
  expire_after_seconds: 900

incidents:
  # Training has diverged after this many non-finite losses in a row,
  bad_losses: 5
  # or this many steps in a row skipped for their gradients, or with a loss scale under this.
  skipped_steps: 25
  min_loss_scale: 1
  # A burst is this many records with NaN or Inf within this time,
  burst_records: 10
  burst_seconds: 60
  # at odds that are this many times those of their series' past.
  burst_rise: 4
  # `status` and `explain` warn of a tensor that would overflow if it grew this many times.
  low_headroom: 4
  # How long incidents and their series outlive a job that has expired.
  keep_seconds: 3600
  # Past this a job's oldest warning is forgotten, or else its oldest critical incident.
  max_per_job: 20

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
  # AMD's panels have thousands of sums for each kernel, and lower the first.
  max_kernels: 200000
  max_kernels_per_job: 10000
  # Dated snapshots kept for each job, beside latest.json and latest.svg.
  keep_per_job: 20
  # Past this size, the jobs that were written longest ago are removed from the folder.
  max_bytes: 1073741824

records:
  # Memory for the latest records of all jobs: half for clean ones, half for quarantined values.
  recent_bytes: 67108864
