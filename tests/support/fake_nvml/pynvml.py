"""The installed pynvml, over a made-up driver instead of libnvidia-ml, so that its real signatures are used.

`tests/support/driver.py` puts this folder on a probe's path, and writes the files that it reads.
"""

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import sys
import threading
from pathlib import Path

FOLDER = Path(os.environ["FAKE_NVML"])
NOT_SUPPORTED, NO_LIBRARY = 3, 12

elsewhere = [each for each in sys.path if Path(each) != Path(__file__).parent]
spec = importlib.machinery.PathFinder.find_spec("pynvml", elsewhere)
real = sys.modules["pynvml"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(real)

xids = os.fdopen(os.open(FOLDER / "xids", os.O_RDWR))
watched = set()


def state():
    return json.loads((FOLDER / "state.json").read_text())


def handle(index):
    return ctypes.cast(index + 1, real.c_nvmlDevice_t)


def index_of(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value - 1


def load_library():
    if state()["init"] == NO_LIBRARY:
        raise real.NVMLError(NO_LIBRARY)


def call(name, *arguments):
    with (FOLDER / "calls").open("a") as calls:
        print(os.getpid(), name, file=calls)
    outputs = [each._obj for each in arguments if hasattr(each, "_obj")]
    inputs = [getattr(each, "value", each) for each in arguments if not hasattr(each, "_obj")]
    if name == "InitWithFlags":
        os.write(1, b"WARNING: the library prints such things\n" if state()["noisy"] else b"")
        return state()["init"]
    if name == "DeviceGetCount_v2":
        outputs[0].value = len(state()["gpus"])
    elif name == "DeviceGetHandleByIndex_v2":
        ctypes.pointer(outputs[0])[0] = handle(inputs[0])
        return state()["gpus"][inputs[0]].get("open", 0)
    elif name == "EventSetWait_v2":
        index, code = map(int, xids.readline().split())
        outputs[0].device, outputs[0].eventData = handle(index), code
        return 0 if index in watched else real.NVML_ERROR_TIMEOUT
    elif name != "EventSetCreate":
        return of_a_gpu(name.removeprefix("Device").removeprefix("Get"), arguments, inputs[1:], outputs)
    return 0


def of_a_gpu(name, arguments, inputs, outputs):
    gpu = state()["gpus"][index_of(arguments[0])]
    if gpu.get("hangs") and name == "PowerUsage":
        threading.Event().wait()
    if gpu.get("error"):
        return gpu["error"]
    if name in ("ClockInfo", "TemperatureThreshold", "TotalEccErrors"):
        name = " ".join([name, *map(str, inputs)])
    elif name == "FieldValues":
        name = f"field {outputs[0][0].fieldId}"
    value = gpu.get(name)
    if name.startswith("field"):
        [field] = outputs[0]
        field.nvmlReturn = NOT_SUPPORTED if value is None else 0
        field.valueType, field.value.siVal = real.NVML_VALUE_TYPE_SIGNED_INT, value or 0
    elif value is None:
        return NOT_SUPPORTED
    elif name == "RegisterEvents":
        watched.add(index_of(arguments[0]))
    elif isinstance(value, str):
        arguments[1].value = value.encode()
    elif isinstance(value, dict):
        for member, each in value.items():
            setattr(outputs[0], member, each.encode() if isinstance(each, str) else each)
    else:
        for output, each in zip(outputs, value if isinstance(value, list) else [value], strict=True):
            output.value = each
    return 0


real._LoadNvmlLibrary = load_library
real._nvmlGetFunctionPointer = lambda name: lambda *arguments: call(name.removeprefix("nvml"), *arguments)
