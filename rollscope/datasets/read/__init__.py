"""Read files in any saved form as lines of UTF-8 JSON, and write results."""
