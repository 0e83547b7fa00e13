"""The journal, the leases and the calls between workers, on NATS JetStream."""
