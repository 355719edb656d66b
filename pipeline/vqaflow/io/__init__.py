"""Reading, atomically writing and hashing files, and reporting progress."""
