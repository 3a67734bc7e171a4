import os
import signal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
# The tests use fake device addresses and streams, which must not reach a real CUDA driver.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A shell starts background jobs with SIGINT ignored, in which case Python installs no handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
