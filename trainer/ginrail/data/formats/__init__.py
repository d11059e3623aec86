"""From bytes to records: finding files, and reading each format."""
