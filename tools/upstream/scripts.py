"""Runs the scripts that come as a JSON list on standard input, in one process, since importing torch takes long.

The last line of its output is a JSON list. For each script it has whether it failed, and what it said.
"""

import contextlib
import io
import json
import sys


def outcome(script: str) -> tuple[bool, str]:
    failure: object = None
    with contextlib.redirect_stdout(printed := io.StringIO()):
        try:
            exec(script, {"__name__": "__main__"})
        except SystemExit as end:
            failure = end.code
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    text = failure if isinstance(failure, str) else printed.getvalue()
    return bool(failure), " ".join(text.split())[:200]


if __name__ == "__main__":
    print(json.dumps([outcome(script) for script in json.load(sys.stdin)]))
