"""Worker processes, which claim jobs and run each in a resource-limited child process."""
