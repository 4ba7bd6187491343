"""A resumable run of a file through a gateway's batches. Remarks for the user go to the log."""
