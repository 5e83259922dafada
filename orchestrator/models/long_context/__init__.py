"""What lets long sequences fit: chunked MLPs, activation offload and sequence parallelism."""
