"""Python child processes: fresh interpreters, and forks that skip 10 s of library imports."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = str(Path(__file__).parents[1])
_FORK_SERVER = multiprocessing.get_context("forkserver")
# Only libraries are preloaded, so each child still imports the package itself.
_FORK_SERVER.set_forkserver_preload(
    ["lightning", "torch_geometric", "numba", "pandas", "sklearn.linear_model", "jsonargparse"]
)


def _build_environment(overrides):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (overrides or {})
    environment["PYTHONPATH"] = os.pathsep.join([environment.get("PYTHONPATH", ""), _ROOT])
    return environment


def run_python(*arguments, env=None, cwd=None):
    """Run a fresh interpreter on one thread, for tests that depend on imports or start-up."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=_build_environment(env),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


class ForkedPython(_FORK_SERVER.Process):
    """A started process that runs `-c code`, `-m module` or a script path, as `python` would.

    It joins the user and network namespaces of the process `namespace_pid`, if that is given.
    """

    def __init__(self, *arguments, env=None, namespace_pid=None):
        super().__init__()
        self.arguments = [str(argument) for argument in arguments]
        self.environment = _build_environment(env)
        self.namespace_pid = namespace_pid
        with tempfile.NamedTemporaryFile(suffix=".log", delete=False) as output:
            self.output_path = Path(output.name)
        self.start()

    def run(self):
        with self.output_path.open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        for kind in ("user", "net") if self.namespace_pid else ():
            with Path(f"/proc/{self.namespace_pid}/ns/{kind}").open() as namespace:
                os.setns(namespace)
        os.environ.clear()
        os.environ.update(self.environment)
        tempfile.tempdir = None  # The server has cached its own `TMPDIR`.
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        match self.arguments:
            case ["-c", code, *arguments]:
                sys.argv = ["-c", *arguments]
                exec(code, {"__name__": "__main__"})
            case ["-m", module, *arguments]:
                sys.argv = [module, *arguments]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case [path, *_]:
                sys.argv = self.arguments
                runpy.run_path(str(Path(path).resolve()), run_name="__main__")

    def wait_for_exit(self, timeout=300):
        """Return the exit code and output. After `timeout` seconds, kill the process and raise."""
        self.join(timeout)
        returncode = self.exitcode
        self.kill()
        output = self.output_path.read_text("utf-8")
        self.output_path.unlink()
        if returncode is None:
            raise TimeoutError(f"No exit within {timeout} s. Output:\n{output}")
        return subprocess.CompletedProcess(self.arguments, returncode, output)


def run_forked_python(*arguments, env=None, timeout=300):
    return ForkedPython(*arguments, env=env).wait_for_exit(timeout)
