"""What `ginrail report` writes."""
