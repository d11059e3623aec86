"""Where rows of metrics and samples go."""
