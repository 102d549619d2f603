"""CUDA's runtime will not start on a stub driver. RawModule asks it three things, which we answer for it."""

import ctypes
from importlib.machinery import ExtensionFileLoader

ANSWERS = {
    "getDevice": ctypes.PYFUNCTYPE(ctypes.c_int)(lambda: 0),
    "getDeviceCount": ctypes.PYFUNCTYPE(ctypes.c_int)(lambda: 1),
    "_ensure_context": ctypes.PYFUNCTYPE(ctypes.py_object)(lambda: None),
}


def answer_for_the_runtime():
    """Call it before CuPy is imported, when its modules find each other's functions in `__pyx_capi__`."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    execute = ExtensionFileLoader.exec_module

    def execute_and_answer(loader, module):
        execute(loader, module)
        if module.__name__ == "cupy_backends.cuda.api.runtime":
            for name, answer in ANSWERS.items():
                module.__pyx_capi__[name] = capsule(answer, name_of(module.__pyx_capi__[name]), None)

    ExtensionFileLoader.exec_module = execute_and_answer
