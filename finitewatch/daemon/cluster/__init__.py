"""A daemon in a cluster: leases on partitions, and requests between workers."""
