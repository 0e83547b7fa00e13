"""The journal as NATS JetStream streams, one for each partition of a cluster's jobs."""
