"""GPU memory with no framework: the driver's API through ctypes, exported by DLPack."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np


class DLManagedTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    ]


class GpuBytes:
    """A view of bytes on cuda:0. It must outlive its uses."""

    def __init__(self, address, shape, strides):
        self.address = address
        numbers = c_int64 * len(shape)
        self.tensor = DLManagedTensor(address, 2, 0, len(shape), 1, 8, 1, numbers(*shape), numbers(*strides))

    def __dlpack__(self):
        capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
        return capsule(ctypes.addressof(self.tensor), b"dltensor", None)


class Gpu:
    def __init__(self, library):
        self.driver = ctypes.CDLL(library)
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *args):
        assert getattr(self.driver, name)(*args) == 0, name

    def upload(self, values):
        """Queues the copy on the default stream, and doesn't wait for it."""
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(values.nbytes))
        self.call("cuMemcpyHtoDAsync_v2", address, c_void_p(values.ctypes.data), c_size_t(values.nbytes), None)
        return GpuBytes(address.value, [values.nbytes], [1])

    def download(self, memory, nbytes):
        values = np.zeros(nbytes, np.uint8)
        self.call(
            "cuMemcpyDtoHAsync_v2", c_void_p(values.ctypes.data), c_uint64(memory.address), c_size_t(nbytes), None
        )
        self.call("cuStreamSynchronize", None)
        return values
