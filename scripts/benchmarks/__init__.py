"""ginrail beside its peers. Start with run.py."""
