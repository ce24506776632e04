"""Child processes, threads, executors, seeds, the console and the cache. None of it depends on Stan."""
