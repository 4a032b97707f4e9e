"""`unmask bench`: throughput, latency and accuracy, offline or against a server."""
