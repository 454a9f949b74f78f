"""What each producer writes, and the reader that turns its rows into batches."""
