"""From records to examples: the data sets that a config names."""
