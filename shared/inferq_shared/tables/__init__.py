"""A table to requests, and their answers to a table. Remarks for the user go to the log."""
