"""Files in and out: any saved form becomes lines of UTF-8 JSON."""
