"""Speed and memory, each as a ratio taken in one run. Start them with `python -m benchmarks.NAME`."""
