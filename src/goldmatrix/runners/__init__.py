"""Where a cell runs: on this machine, in a batch job, or in a GitLab pipeline."""
