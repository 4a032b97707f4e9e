"""From what each step settles to the text and records that callers get."""
