import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
