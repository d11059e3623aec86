"""What `ginrail check` shows and tests."""
