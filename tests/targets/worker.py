"""Runs files for another process, on a runtime that needs its own interpreter or may crash. It needs no torch.

A request is a file's bytes and its inputs by name, and the answer is the results or an error's text. NumPy has no
bfloat16, so each tensor comes as an array and a flag which says that the array holds such bits.
"""

import ctypes
import functools
import os
import pickle
import sys

import numpy as np

BFLOAT16 = 16


@functools.lru_cache(maxsize=1)
def on_onnxruntime(model):
    import onnxruntime as ort

    session = ort.InferenceSession(model)

    def fed(array, is_bfloat16):
        if is_bfloat16:
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, BFLOAT16)
        return ort.OrtValue.ortvalue_from_numpy(array)

    def read(value):
        if value.data_type() != "tensor(bfloat16)":
            return value.numpy(), False
        bits = np.empty(value.shape(), np.uint16)
        ctypes.memmove(bits.ctypes.data, value.data_ptr(), bits.nbytes)
        return bits, True

    return lambda feeds: [read(y) for y in session.run_with_ort_values(None, {k: fed(*x) for k, x in feeds.items()})]


@functools.lru_cache(maxsize=1)
def on_opencv(model):
    import cv2

    net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))

    def run(feeds):
        for name, (array, is_bfloat16) in feeds.items():
            net.setInput((array.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else array, name)
        return [(np.array(y), False) for y in net.forward(net.getUnconnectedOutLayersNames())]

    return run


def on_one_openvino_thread(model):
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(model), "CPU", {"INFERENCE_NUM_THREADS": 1})
    return lambda feeds: [(y, False) for y in compiled([array for array, _ in feeds.values()]).values()]


if __name__ == "__main__":
    load, answers = globals()[f"on_{sys.argv[1]}"], os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A runtime may print.
    while sys.stdin.buffer.peek():
        model, feeds = pickle.load(sys.stdin.buffer)
        try:
            answer = load(model)(feeds)
        except Exception as error:
            answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()
