"""Puts the emulated driver behind a libcuda.so.1, so that calls go through the real cuda.bindings.

That library stays for the life of the process, so only a new process may use this.
"""

import ctypes
import traceback

from tests.gpu_emulator.kernels import HERE, build

_FAILED = 999
_TYPES = {"i": ctypes.c_int, "p": ctypes.c_uint64, "s": ctypes.c_char_p}
# Each parameter is an int, a pointer or size, or a string. A capital is where to put the answer.
_SETTING_UP = {
    "cuDeviceGetCount": "I",
    "cuDeviceGet": "Ii",
    "cuDeviceGetAttribute": "Iii",
    "cuDevicePrimaryCtxRetain": "Pi",
    "cuMemHostAlloc": "Ppi",
    "cuMemHostGetDevicePointer": "Ppi",
    "cuThreadExchangeStreamCaptureMode": "I",
}
_WORKING = {
    "cuCtxPushCurrent": "p",
    "cuCtxPopCurrent": "P",
    "cuCtxGetCurrent": "P",
    "cuCtxGetDevice": "I",
    "cuCtxSynchronize": "",
    "cuModuleLoadData": "Ps",
    "cuModuleGetFunction": "Pps",
    "cuLaunchKernel": "piiiiiiippp",
    "cuMemsetD8Async": "pipp",
    "cuMemcpyHtoDAsync": "pppp",
    "cuMemcpyDtoHAsync": "pppp",
    "cuStreamSynchronize": "p",
    "cuStreamIsCapturing": "pI",
    "cuEventCreate": "Pi",
    "cuEventRecord": "pp",
    "cuStreamWaitEvent": "ppi",
    "cuEventDestroy": "p",
}
_kept = []


def _body(method, codes):
    def body(*values):
        paired = list(zip(codes, values, strict=True))
        answers = [_TYPES[code.lower()].from_address(x) for code, x in paired if code.isupper()]
        given = [x for code, x in paired if code.islower()]
        try:
            is_exchange = "Exchange" in method.__name__
            status, *results = method(*[answers[0].value] if is_exchange else given)
        except Exception:
            traceback.print_exc()
            return _FAILED
        for answer, result in zip(answers, results, strict=True):
            answer.value = result
        return status

    parameters = [_TYPES.get(code, ctypes.c_uint64) for code in codes]
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(body)


def install(driver, is_idle):
    """An idle driver only describes its GPUs, and returns at once from any other call."""
    source = (HERE / "libcuda.c").read_text()
    library = build(source, "-O1 -shared -fPIC -Wl,-soname,libcuda.so.1", "c")
    for name, codes in (_SETTING_UP if is_idle else _SETTING_UP | _WORKING).items():
        _kept.append(_body(getattr(driver, name), codes))
        library.give(name.encode(), _kept[-1])
    if is_idle:
        driver.current_gpu = lambda: 0
