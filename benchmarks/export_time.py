"""The processor time that a transformer's export takes, with the stock exporter and with ours. Prints a table."""

import argparse
import gc
import logging
import time
import warnings

import torch
from torch import nn

from benchmarks.timing import Workload, export


def transformer(layers: int, dtype: torch.dtype) -> Workload:
    layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).to(dtype).eval()
    return Workload(model, (torch.randn(2, 32, 128, dtype=dtype),))


def seconds(work: Workload, faithful: bool) -> float:
    gc.collect()
    start = time.process_time()
    export(work, faithful)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export_time", description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[6, 24])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for faithful in (False, True):
        export(transformer(1, torch.float16), faithful)  # The first export also imports much of torch.
    print("| layers | type | stock s | faithful s | ratio |\n" + "|---" * 5 + "|")
    for layers in arguments.layers:
        for dtype in (torch.float32, torch.float16):
            stock, ours = (seconds(transformer(layers, dtype), faithful) for faithful in (False, True))
            print(f"| {layers} | {str(dtype)[6:]} | {stock:.1f} | {ours:.1f} | {ours / stock:.2f} |", flush=True)


if __name__ == "__main__":
    main()
