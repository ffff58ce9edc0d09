collect_ignore = ["soak.py", "workloads.py"]  # a script and its module
