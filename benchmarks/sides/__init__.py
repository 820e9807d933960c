"""What runs in a process of its own. Each module takes a task as JSON, and writes its figures to `out`."""
