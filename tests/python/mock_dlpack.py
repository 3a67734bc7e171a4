"""A DLPack producer and consumer in ctypes, which count deleter calls and record arguments."""

import ctypes as c

import numpy as np

READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
Deleter = c.CFUNCTYPE(None, c.c_void_p)


class DLTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_uint32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", DLTensor), ("context", c.c_void_p), ("deleter", Deleter))


class Versioned(c.Structure):
    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", DLTensor),
    )


def bind_python_api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


new_capsule = bind_python_api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
get_capsule_name = bind_python_api("PyCapsule_GetName", c.c_char_p, c.py_object)
get_capsule_pointer = bind_python_api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
rename_capsule = bind_python_api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)
NAMES = {Legacy: b"dltensor", Versioned: b"dltensor_versioned"}
USED_CAPSULE_NAME = b"used_dltensor_versioned"
# Keeps each producer alive, because a tensor may use its structs and deleter after the test ends.
LIVE_PRODUCERS = []


def peek_capsule(capsule):
    """Returns the managed tensor in `capsule` without taking ownership."""
    name = get_capsule_name(capsule)
    managed = (Legacy if name == NAMES[Legacy] else Versioned).from_address(
        get_capsule_pointer(capsule, name)
    )
    managed.capsule = capsule
    return managed


def consume_capsule(capsule):
    """Takes ownership of the managed tensor in a versioned `capsule`. The caller must delete it."""
    managed = peek_capsule(capsule)
    rename_capsule(capsule, USED_CAPSULE_NAME)
    return managed


class Producer:
    """Exports the int32 values 0 to 7. Keyword arguments override fields of the DLPack structs."""

    def __init__(self, shape=(8,), strides=None, major=1, flags=0, **fields):
        self.values = np.arange(8, dtype=np.int32)
        LIVE_PRODUCERS.append(self)
        self.deleted, self.calls, self.exports = 0, [], []
        self.deleter = Deleter(self.count_deletion)
        self.major, self.flags = major, flags
        self.shape = (c.c_int64 * len(shape))(*shape)
        self.strides = strides and (c.c_int64 * len(shape))(*strides)
        self.fields = {"data": self.values.ctypes.data, "device_type": 1, "bits": 32, "lanes": 1}
        self.fields |= {"ndim": len(shape), "shape": self.shape, "strides": self.strides, **fields}

    def count_deletion(self, _):
        self.deleted += 1

    def make_capsule(self, kind=Versioned, **fields):
        managed = kind(tensor=DLTensor(**self.fields | fields), deleter=self.deleter)
        managed.major, managed.minor, managed.flags = self.major, 1, self.flags
        self.exports.append(managed)
        return new_capsule(c.addressof(managed), NAMES[kind], None)

    def __dlpack__(self, **arguments):
        self.calls.append(arguments)
        if arguments.get("dl_device") == (1, 0):
            return self.make_capsule(data=self.values.ctypes.data, device_type=1, device_id=0)
        return self.make_capsule()


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.make_capsule(Legacy)


class VersionedOnlyProducer(Producer):
    def __dlpack__(self, *, max_version, stream=None, copy=None):
        assert max_version >= (1, 0)
        return self.make_capsule()
