"""The module in which onnxruntime defines its Python classes."""
# ruff: noqa: F401

from .._adapter import AdapterFormat
from .._binding import IOBinding
from .._enums import OrtDeviceVendorId
from .._memory import OrtDevice
from .._providers import check_and_normalize_provider_args
from .._session import InferenceSession
from .._value import OrtValue, copy_tensors

Session = InferenceSession
