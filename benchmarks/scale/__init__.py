"""One daemon's speed, delay and memory, beside other ways of doing its work."""
