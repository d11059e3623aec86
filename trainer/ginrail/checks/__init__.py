"""What `ginrail check`, `batch` and `plan` show and test."""
