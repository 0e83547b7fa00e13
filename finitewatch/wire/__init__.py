"""What senders and the daemon agree on. docs/protocol.md is the specification."""
