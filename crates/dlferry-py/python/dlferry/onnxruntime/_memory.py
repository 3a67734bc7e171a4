"""Descriptions of devices and allocators."""

from collections.abc import Mapping
from dataclasses import dataclass

from ._enums import OrtAllocatorType, OrtDeviceMemoryType, OrtDeviceVendorId, OrtMemType

# The device type and the default vendor of each name. A type's first name is its default.
_DEVICES = {
    "cpu": (0, OrtDeviceVendorId.NONE),
    "cuda": (1, OrtDeviceVendorId.NVIDIA),
    "gpu": (1, OrtDeviceVendorId.NONE),
    "webgpu": (1, OrtDeviceVendorId.NONE),
    "npu": (3, OrtDeviceVendorId.NONE),
    "cann": (3, OrtDeviceVendorId.HUAWEI),
    "dml": (4, OrtDeviceVendorId.MICROSOFT),
}


class OrtDevice:
    """A device. Create one with `make`."""

    cpu = staticmethod(lambda: 0)
    cuda = staticmethod(lambda: 1)
    default_memory = staticmethod(lambda: 0)

    def __init__(self, device_type: int, memory_type: int, device_id: int) -> None:
        self._name = next(name for name, entry in _DEVICES.items() if entry[0] == device_type)
        self._memory_type = memory_type
        self._device_id = device_id
        self._vendor_id: int = _DEVICES[self._name][1]

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        """Describe the device `device_id` of a type such as "cpu" or "cuda"."""
        if ort_device_name not in _DEVICES:
            raise ValueError(f"device type must be in {list(_DEVICES)}, got {ort_device_name!r}")
        device_type, default_vendor_id = _DEVICES[ort_device_name]
        device = OrtDevice(device_type, 0, device_id)
        device._vendor_id = default_vendor_id if vendor_id < 0 else vendor_id
        if device._vendor_id != OrtDeviceVendorId.NVIDIA:
            device._name = ort_device_name
        return device

    def device_id(self) -> int:
        """Return the index of the device."""
        return self._device_id

    def device_type(self) -> int:
        """Return ONNX Runtime's code for the device type."""
        return _DEVICES[self._name][0]

    def device_vendor_id(self) -> int:
        """Return the PCI identifier of the vendor."""
        return self._vendor_id

    def device_mem_type(self) -> int:
        """Return the `OrtDeviceMemoryType`."""
        return self._memory_type

    def _get_c_device(self) -> "OrtDevice":
        return self


def format_device(device_type: str | OrtDevice, device_id: int = 0, vendor_id: int = -1) -> str:
    """Return dlferry's name for a device, such as "cuda:0"."""
    if device_type == "cpu":
        return "cpu"
    if isinstance(device_type, str):
        device_type = OrtDevice.make(device_type, device_id, vendor_id)
    return "cpu" if device_type._name == "cpu" else f"{device_type._name}:{device_type._device_id}"


@dataclass(frozen=True)
class OrtMemoryInfo:
    """The location of an allocator's memory."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0


class OrtArenaCfg:
    """The parameters of an arena, as a mapping or by position. dlferry's allocator has none."""

    def __init__(self, max_mem: int | Mapping[str, int], *parameters: int) -> None:
        names = "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk"
        vars(self).update(zip(names, parameters, strict=False))
        vars(self).update(max_mem if isinstance(max_mem, Mapping) else {"max_mem": max_mem})


def create_and_register_allocator(
    mem_info: OrtMemoryInfo, arena_config: OrtArenaCfg | None, /
) -> None:
    """Do nothing, because dlferry's sessions already share one CPU allocator."""
