"""Run model.onnx on this machine, and judge its results against PyTorch's, which are saved beside it.

It needs NumPy, onnx and the runtime. Exit codes: 0 it holds, 1 problems were found, 2 it could not run.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import hashlib
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

try:
    import numpy as np
    import onnx
except ImportError as error:
    print(f"replay: it needs NumPy and onnx: {error}", file=sys.stderr)
    sys.exit(2)

MANIFEST, MODEL, FORMAT = "replay.json", "model.onnx", 1
HOLDS, CANNOT_TELL, FAILS = "holds", "cannot tell", "fails"
CPU, WEBGPU, OPENVINO = "CPUExecutionProvider", "WebGpuExecutionProvider", "OpenVINO"
PROVIDERS = {"cpu": CPU, "cuda": "CUDAExecutionProvider", "webgpu": WEBGPU, "openvino": OPENVINO}
FULL_PRECISION = {PROVIDERS["cuda"]: {"use_tf32": "0"}, OPENVINO: {"INFERENCE_PRECISION_HINT": "f32"}}
SOME_VALUES = 8
"""With fewer, one sample of the noise is too often small by luck."""


class CannotRunError(Exception):
    """The message is one line."""


def say(text: object, file: Any = None) -> None:
    """Names come from the model, so they may hold anything."""
    print("".join(x if x.isprintable() else " " for x in str(text)).rstrip(), file=file, flush=True)


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for piece in iter(lambda: file.read(1 << 20), b""):
            digest.update(piece)
    return digest.hexdigest()


def seal(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def existing(path: Path) -> Path:
    if not path.is_file():
        raise CannotRunError(f"{path} is missing. Copy the whole folder again.")
    return path


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        content = json.loads(existing(folder / MANIFEST).read_bytes())
        is_whole = content.pop("sha256") == seal(content)
    except (ValueError, LookupError, AttributeError, TypeError):
        is_whole = False
    if not is_whole:
        raise CannotRunError(f"{folder / MANIFEST} is damaged. Copy it again.")
    if content["format"] != FORMAT:
        raise CannotRunError(f"{folder} is from another version. Run the replay.py that is in it.")
    return content


def check_files(folder: Path, manifest: dict[str, Any]) -> bool:
    """Whether the model is the one that was saved. Another may be judged, but a damaged one may not."""
    for name, expected in manifest["data_files"].items():
        if checksum(existing(folder / name)) != expected:
            raise CannotRunError(f"{folder / name} is damaged. Copy it again.")
    path, saved = existing(folder / MODEL), manifest["model_files"].items()
    if all((folder / name).is_file() and checksum(folder / name) == expected for name, expected in saved):
        return True
    try:
        model = onnx.load(path, load_external_data=False)
        for stored in ({x.key: x.value for x in tensor.external_data} for tensor in model.graph.initializer):
            end = int(stored.get("offset", 0)) + int(stored.get("length", 0))
            if stored and existing(folder / stored["location"]).stat().st_size < end:
                raise CannotRunError(f"{folder / stored['location']} is cut short. Copy it again.")
        onnx.checker.check_model(path)
    except CannotRunError:
        raise
    except Exception:
        raise CannotRunError(f"{path} is damaged, or is not an ONNX file. Copy it again.") from None
    return False


def read_tensor(path: Path) -> np.ndarray:
    array = np.array(onnx.numpy_helper.to_array(tensor := onnx.load_tensor(path)))
    if tensor.data_type == onnx.TensorProto.BFLOAT16 and array.dtype.name != "bfloat16":
        raise CannotRunError(f"onnx {onnx.__version__} cannot read the bfloat16 values of {path}. Install a later one.")
    return array


def bfloat16() -> Any:
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


@functools.cache
def webgpu_devices(ort: Any) -> list[Any]:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == WEBGPU][:1]


class OnnxRuntime:
    def __init__(self, model: str | bytes, provider: str, settings: Any, optimize: bool, scratch: str) -> None:
        import onnxruntime as ort

        self.ort, options, providers = ort, ort.SessionOptions(), [(provider, settings)]
        options.log_severity_level = 4
        # The profile tells which provider ran each node.
        options.enable_profiling, options.profile_file_prefix = provider != CPU, os.path.join(scratch, "profile")
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if provider == WEBGPU:
            options.add_provider_for_devices(webgpu_devices(ort), settings)
        elif provider not in ort.get_available_providers():
            raise RuntimeError(f"this ONNX Runtime has only {', '.join(ort.get_available_providers())}")
        self.session = ort.InferenceSession(
            model, options, None if provider == WEBGPU else providers, enable_fallback=False
        )
        if provider not in self.session.get_providers():
            raise RuntimeError("it is installed, but did not start; check its libraries and the device")

    def _fed(self, x: np.ndarray) -> Any:
        if x.dtype.name == "bfloat16":
            return self.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint16), onnx.TensorProto.BFLOAT16)
        return self.ort.OrtValue.ortvalue_from_numpy(x)

    def _read(self, value: Any) -> np.ndarray:
        if value.data_type() != "tensor(bfloat16)":
            return value.numpy().copy()
        result = np.empty(value.shape(), bfloat16())
        ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
        return result

    def __call__(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        results = self.session.run_with_ort_values(None, {name: self._fed(x) for name, x in feeds.items()})
        return [self._read(value) for value in results]

    def nodes_on_cpu(self) -> list[str]:
        events = json.loads(Path(self.session.end_profiling()).read_bytes())
        nodes = (x for x in events if x["name"].endswith("_kernel_time") and x["args"].get("provider") == CPU)
        return list(dict.fromkeys(f"{x['args']['op_name']} {x['name'].removesuffix('_kernel_time')}" for x in nodes))


class OpenVino:
    def __init__(self, model: str | bytes, provider: str, settings: Any, optimize: bool, scratch: str) -> None:
        import openvino

        self.openvino, core = openvino, openvino.Core()
        # A stream of one thread drops a run's errors.
        streams = {"NUM_STREAMS": 0} if os.cpu_count() == 1 else {}
        self.compiled = core.compile_model(core.read_model(model), "CPU", {**settings, **streams})

    def __call__(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        request, bf16 = self.compiled.create_infer_request(), self.openvino.Type.bf16
        for position, port in enumerate(self.compiled.inputs):
            # It drops an input that nothing reads, and may rename one that is also an output.
            x = feeds[next(iter(port.get_names() & feeds.keys()), list(feeds)[position])]
            request.set_tensor(port, fed := self.openvino.Tensor(port.get_element_type(), list(x.shape)))
            np.copyto(fed.data, x.view(np.float16) if x.dtype.name == "bfloat16" else x, "no")
        request.infer()
        return [np.array(y.data.view(bfloat16()) if y.element_type == bf16 else y.data) for y in request.output_tensors]


def binades(values: np.ndarray) -> np.ndarray:
    """Numbers that are the same for values of a like size."""
    return np.where(values == 0, 0, np.frexp(np.nan_to_num(values, nan=0, posinf=0, neginf=0))[1] + 1075)


def samples_needed(size: int, used: float = 0.0) -> int:
    """How many samples of the noise confirm a failure, given its error as a share of what is allowed.

    They hold at least 16 values, since the largest of fewer errors is too often small.
    """
    return 2 if used > 10 and size >= 256 else max(5, math.ceil(16 / max(size, 1)))


class Result:
    """One result of one run against PyTorch's. `rule` is its entry in the manifest."""

    def __init__(self, got: np.ndarray, folder: Path, index: int, rule: dict[str, Any]) -> None:
        self.rule, self.want = rule, read_tensor(folder / f"output_{index}.pb")
        self.got = got.astype(self.want.dtype) if rule.get("is_number") else got
        self.is_float = self.want.dtype.kind == "f" or self.want.dtype.name == "bfloat16"
        self.saved = {kind: read_tensor(folder / f"{kind}_{index}.pb") for kind in rule["files"]}

    def mismatch(self) -> str | None:
        if (self.got.shape, self.got.dtype) != (self.want.shape, self.want.dtype):
            return f"{self.got.dtype}{list(self.got.shape)} here, {self.want.dtype}{list(self.want.shape)} in PyTorch"
        if self.is_float:
            self.got, self.want = self.got.astype(np.float64), self.want.astype(np.float64)
        self.same = (self.got == self.want) | ((self.got != self.got) & (self.want != self.want))
        if not (self.same | (np.isfinite(self.got) & np.isfinite(self.want))).all():
            return "NaN or infinity in other places than PyTorch's"
        self.gaps = np.where(self.same, 0, abs(self.got.astype(np.float64) - self.want))
        return None

    def in_steps(self, gaps: np.ndarray) -> float:
        """A quantised model's result has a limit on its largest error, and one on the length of all its errors."""
        gaps = gaps if self.is_float or self.want.itemsize == 1 else (gaps != 0) * 1.0
        steps = self.rule["steps"]
        return float(max(gaps.max(initial=0) / steps["largest"], np.linalg.norm(gaps.ravel()) / steps["length"]))

    def used(self, samples: int) -> float:
        """The worst error as a share of what is allowed, with so many samples of PyTorch's own noise."""
        if "steps" in self.rule:
            return self.in_steps(self.gaps)
        exact = self.saved.get("exact", self.want)
        sample = self.rule["samples"][:samples][-1] if self.rule["samples"] else {}
        if not self.is_float:
            wrong = int((~self.same & (self.got != exact)).sum())
            return wrong / sample["wrong_values"] if sample.get("wrong_values") else np.inf if wrong else 0.0
        if "relative_l2" in self.rule:
            finite = self.want[np.isfinite(self.want)]
            scale = abs(finite).max(initial=0) or 1.0
            error = np.linalg.norm(self.gaps.ravel() / scale) / (np.linalg.norm(finite / scale) or 1.0)
            return float(error / self.rule["relative_l2"])
        if "allowed" not in self.saved:
            signs = (np.signbit(self.got) == np.signbit(self.want)) | np.isnan(self.want)
            return 0.0 if (self.same & signs).all() else np.inf
        more = np.zeros(2100)
        for binade, allowed in sample.get("allowed_by_binade", ()):
            more[binade] = allowed
        # A value is judged by the nearer of PyTorch's result and that of its float64 run.
        error = np.fmin(self.gaps, abs(self.got - exact))
        return float(
            np.where(error == 0, 0, error / np.maximum(self.saved["allowed"], more[binades(exact)])).max(initial=0)
        )

    def judge(self, samples: int, is_saved_model: bool) -> tuple[str, str, int]:
        """The verdict, the reason, and the number of samples that the run has reached."""
        if problem := self.mismatch():
            return FAILS, problem, samples
        known = self.rule["samples"]
        samples = max(samples, self.rule.get("fewest_samples", 1))
        first, used = self.used(1), self.used(samples)
        # One sample of the noise can be tiny by luck, so a failure is confirmed against more.
        while used > 1 and samples < min(len(known), samples_needed(self.got.size, used)):
            used = self.used(samples := samples + 1)
        used = first if 1 < first <= 2 * used and self.got.size >= SOME_VALUES else used
        text = f"largest error {self.gaps.max(initial=0):.3g}, "
        text += f"{used:.3g} of what is allowed" if used < np.inf else "where PyTorch's own values are needed"
        decoy = known[:samples][-1].get("decoy") if known else None
        if used > 1:
            return FAILS, text, samples
        if is_saved_model and used >= self.rule.get("fault_from", np.inf):
            return FAILS, f"{text}, but verify traced this much to {self.rule['fault']}", samples
        if "steps" in self.rule and self.is_float and 0 < self.in_steps(abs(self.want[np.isfinite(self.want)])) <= used:
            return CANNOT_TELL, f"{text}, but the steps are so large that zeros would be as near", samples
        if used and decoy is not None and decoy <= max(1, 4 * used):
            return CANNOT_TELL, f"{text}, but PyTorch's own noise would let zeros or shuffled values pass too", samples
        return HOLDS, text, samples


def worst(verdicts: list[str]) -> str:
    return max(verdicts, key=[HOLDS, CANNOT_TELL, FAILS].index, default=HOLDS)


def replay_runs(folder: Path, manifest: dict[str, Any], run: Any, samples: dict[int, int], is_saved_model: bool) -> str:
    graph = onnx.load(folder / MODEL, load_external_data=False).graph
    names = [x.name for x in graph.input if x.name not in {weight.name for weight in graph.initializer}]
    verdicts, states, count = [], dict[int, Any](), manifest["state"]
    for number, saved in enumerate(manifest["runs"]):
        data, rules = folder / f"test_data_set_{number}", saved["results"]
        inputs = [read_tensor(data / f"input_{index}.pb") for index in range(saved["inputs"])]
        try:
            if count and saved["after"] is not None:
                # The saved state is PyTorch's. The file goes on from its own, so that its errors add up as in use.
                inputs[-count:] = states.get(saved["after"], [])
            if len(inputs) != len(names):
                raise ValueError(f"the model takes {len(names)} inputs, and there are {len(inputs)}")
            if len(results := run(dict(zip(names, inputs)))) != len(rules):  # noqa: B905
                raise ValueError(f"the model gives {len(results)} results, and PyTorch {len(rules)}")
        except Exception as error:
            say(f"  {saved['label']}: {'stopped' if saved['is_made_up'] else FAILS}: {error}")
            verdicts += [] if saved["is_made_up"] else [FAILS]
            continue
        states[number], found = results[len(results) - count :], []
        for index, (got, rule) in enumerate(zip(results, rules)):  # noqa: B905
            result = Result(got, data, index, rule)
            verdict, text, samples[number] = result.judge(samples.get(number, 1), is_saved_model)
            say(f"  {saved['label']}: {rule['name']} {verdict}: {text}")
            found.append(verdict)
        # Values that verify made up may be worse conditioned than any that the model will meet.
        verdicts += [] if saved["is_made_up"] and worst(found) == CANNOT_TELL else found
    return worst(verdicts)


def replay(folder: Path, provider: str, scratch: str) -> str:
    manifest = read_manifest(folder)
    if "folders" in manifest:
        verdicts = {name: replay(folder / name, provider, scratch) for name in manifest["folders"]}
        others = [name for name, verdict in verdicts.items() if verdict != HOLDS]
        say(f"{len(verdicts) - len(others)} of {len(verdicts)} models hold.")
        for name in others:
            say(f"  {name}: {verdicts[name]}")
        return worst(list(verdicts.values()))
    is_saved_model, samples, found = check_files(folder, manifest), dict[int, int](), []
    if not is_saved_model:
        say(f"{folder / MODEL} is not the model that was saved. It is judged by the same results.")
    for finding in manifest["findings"] + manifest["findings_on_cpu"] * (provider == CPU) if is_saved_model else ():
        say(f"{manifest['title']} {FAILS}: {finding}")
        found.append(FAILS)
    settings = {} if manifest["default_settings"] else FULL_PRECISION.get(provider, {})
    crashes = is_saved_model and provider == CPU and manifest["findings_on_cpu"]
    for optimize in [True] if provider == OPENVINO else [False] if crashes else [True, False]:
        say(f"{manifest['title']} on {provider}, {'with' if optimize else 'without'} the runtime's optimisations")
        try:
            run: Any = runner_for(provider)(str(folder / MODEL), provider, settings, optimize, scratch)
        except Exception as error:
            say(f"  {FAILS}: the model does not load: {error}")
            found.append(FAILS)
            continue
        found.append(replay_runs(folder, manifest, run, samples, is_saved_model))
        if provider not in (CPU, OPENVINO):
            say(f"  Nodes that fell back to the CPU: {', '.join(run.nodes_on_cpu()) or 'none'}")
    return worst(found)


def runner_for(provider: str) -> Any:
    return OpenVino if provider == OPENVINO else OnnxRuntime


def require(provider: str, scratch: str) -> None:
    """So that a later error is about the model."""
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    try:
        runner_for(provider)(onnx.parser.parse_model(text).SerializeToString(), provider, {}, True, scratch)
    except Exception as error:
        raise CannotRunError(f"{provider} cannot be used: {error}") from None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent, help="the default is this one")
    parser.add_argument("--provider", action="append", help="cpu (the default), cuda, webgpu, openvino or a full name")
    given = parser.parse_args(argv)
    providers = list(dict.fromkeys(PROVIDERS.get(name.lower(), name) for name in given.provider or ["cpu"]))
    try:
        with tempfile.TemporaryDirectory() as scratch, np.errstate(all="ignore"):
            for provider in providers:
                require(provider, scratch)
            verdict = worst([replay(given.folder, provider, scratch) for provider in providers])
    except Exception as error:  # Python's own exit code would say that the model fails.
        say(f"replay: {error if isinstance(error, (CannotRunError, OSError)) else repr(error)}", sys.stderr)
        return 2
    say(f"Verdict: {verdict}")
    return int(verdict != HOLDS)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
