"""`nox` runs the tests on each supported torch, with the oldest and the newest dependencies that we declare."""

import nox

OLDEST = ["onnx==1.23.0", "onnx-ir==1.0.0", "onnxruntime==1.23.2", "onnxscript==0.7.2"]
MATRIX = {
    "2.7-oldest": ["torch==2.7.*", *OLDEST],
    "2.8": ["torch==2.8.*"],
    "2.13": ["torch==2.13.*"],
    "newest": ["torch"],
}


@nox.session
@nox.parametrize("pins", list(MATRIX.values()), ids=list(MATRIX))
def tests(session: nox.Session, pins: list[str]) -> None:
    session.install(*pins, "-e", ".[cpu,test]")
    session.run("python", "-m", "pytest", "-n", "auto", *session.posargs)
