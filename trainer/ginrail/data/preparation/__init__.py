"""From records to arrays in the cache, and those arrays as a folder that hosts share."""
