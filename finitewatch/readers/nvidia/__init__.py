"""What the reader of Nsight Compute's files is made of."""
