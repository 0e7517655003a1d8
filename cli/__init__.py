"""What a user sees: flags, progress, the run folder, plots, and MPI ranks."""
