"""All that uses Ray: replicas for batch jobs and for serving, and the Ray Data stage. It needs the `ray` extra."""
