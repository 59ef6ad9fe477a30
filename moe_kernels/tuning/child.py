"""Runs trials in a process of their own, which is replaced when one crashes or hangs."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from ..common.errors import Declined
from ..runtime.tuned import Setting
from ..spec.problems import LayerProblem

_SETUP_SECONDS = 600  # to import PyTorch, make the weights and find the right answer


class Child:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen | None = None

    def start(self) -> None:
        if self._process is not None:
            return
        self._connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._ready_for: object = None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.trial", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the parent alone, and compilers die with the child
            )

    def close(self) -> str:
        """Returns how the process ended."""
        process, self._process = self._process, None
        if process is None:
            return ""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        with self._connection, self._output as output:
            output.seek(0)
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"{ending}: {last_line}" if last_line else f"{ending}"

    def _ask(self, problem: LayerProblem, limit: float, *request: object) -> list[float]:
        try:
            self._connection.send((problem, limit, *request))
            if not self._connection.poll(limit):
                self.close()
                raise Declined(f"it hung: no answer in {limit:g} s")
            answer, is_sound = self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                assert self._process is not None
                self._process.wait(5)  # for its own exit status
            raise Declined(f"it crashed ({self.close()})") from None
        if not is_sound:
            self.close()
        if isinstance(answer, str):
            raise Declined(answer)
        return answer

    def seconds(
        self, problem: LayerProblem, settings: Sequence[Setting], tokens: int, samples: int
    ) -> list[float]:
        """Raises `Declined` if a setting fails, and OSError if none could succeed."""
        self.start()
        if self._ready_for != (problem, tokens):
            try:
                self._ask(problem, _SETUP_SECONDS, [], tokens, 0)
            except Declined as reason:
                raise ChildProcessError(f"the tuner could not set up {tokens} tokens: {reason}") from None
            self._ready_for = problem, tokens
        return self._ask(problem, self._timeout, settings, tokens, samples)
