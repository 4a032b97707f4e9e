"""Stores answers so that a job can resume: the output file, and the record of the job that wrote it."""
