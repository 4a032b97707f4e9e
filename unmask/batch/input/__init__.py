"""Reads a data set: its files, their rows, and what the columns mean."""
