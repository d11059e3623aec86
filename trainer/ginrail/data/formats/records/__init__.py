"""Files of records with named fields. `tables` chooses the reader for each."""
