"""`nox` runs the tests on each supported torch, with the oldest and the newest dependencies that we declare."""

import nox

nox.options.error_on_missing_interpreters = True

OLDEST = ["numpy==1.26.*", "onnx==1.23.0", "onnx-ir==1.0.0", "onnxruntime==1.23.2", "onnxscript==0.7.2", "rich==13.*"]
MATRIX = [
    nox.param("3.10", ["torch==2.7.*", *OLDEST], id="2.7-oldest"),
    nox.param("3.11", ["torch==2.8.*"], id="2.8"),
    nox.param("3.11", ["torch==2.13.*"], id="2.13"),
    nox.param("3.13", ["torch"], id="newest"),
]


@nox.session
@nox.parametrize(("python", "pins"), MATRIX)
def tests(session: nox.Session, pins: list[str]) -> None:
    session.install(*pins, "-e", ".[cpu,test]")
    session.run("python", "-m", "pytest", "-n", "auto", *session.posargs)
