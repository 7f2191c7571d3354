"""Executes a config file with private copies of the modules in its directory.

Each execution gets a package whose path is that directory, and an `__import__` that searches it.
So two directories may each have a helper.py, an import inside a method works after the file has
returned, and reloading the file applies an edit.
"""

import builtins
import contextlib
import importlib.util
import itertools
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from resnets.errors import ConfigError

_PACKAGE_PREFIX = "_resnets_config_"
_package_numbers = itertools.count()


def execute_file(path: Path, *function_names: str) -> dict[str, Any]:
    """Returns the file's globals, with each named function replaced by its result or None."""
    if path.name == "config.json":
        raise ConfigError(
            f"{path} is a run's record, but a config is a Python file. In one, that run's "
            "settings are resnets.load(RUN).config."
        )
    filename = str(path.absolute())
    try:
        with _import_file(filename) as module:
            namespace = vars(module)
            return namespace | {n: namespace.get(n, lambda: None)() for n in function_names}
    except SyntaxError as error:
        location = f"{error.filename or path}, line {error.lineno or 1}"
        raise ConfigError(f"{location}: {error.msg}") from error
    except Exception as error:
        line = _find_error_line(error, filename)
        location = f"{path}, line {line}" if line else str(path)
        cause = " ".join(str(error).split())
        raise ConfigError(f"{location}: {type(error).__name__}: {cause}") from error


def _find_error_line(error: Exception, filename: str | None) -> int | None:
    """Returns the line number of the traceback's innermost frame in `filename`."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame.lineno for frame in frames if frame.filename == filename), None)


@contextlib.contextmanager
def _import_file(filename: str) -> Iterator[ModuleType]:
    """Inside the context the directory is also on `sys.path`, for `importlib.import_module`."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    importlib.invalidate_caches()
    directory, imported_before = os.path.dirname(filename), set(sys.modules)
    package = ModuleType(f"{_PACKAGE_PREFIX}{next(_package_numbers)}")
    package.__path__, package.__file__ = [directory], filename
    module = ModuleType(f"{package.__name__}.__config__")
    module.__file__ = filename
    sys.modules.update({package.__name__: package, module.__name__: module})
    sys.path.append(directory)
    try:
        _Loader(module.__name__, filename).exec_module(module)
        yield module
    finally:
        sys.path.remove(directory)
        for name in sys.modules.keys() - imported_before:
            file = getattr(sys.modules[name], "__file__", None)
            if file == os.path.join(directory, f"{name}.py"):
                del sys.modules[name]


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode would outlive an edit within the same second.
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import_module}
        exec(self.get_code(self.name), vars(module))

    def _import_module(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        package, root = self.name.partition(".")[0], name.partition(".")[0]
        if level or not _is_local(root, sys.modules[package]):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{package}.{root}"]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PACKAGE_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def _is_local(name: str, package: ModuleType) -> bool:
    """The config's directory takes precedence over the working directory, but not a library."""
    if name == "resnets" or name in sys.stdlib_module_names:
        return False
    if not (local := PathFinder.find_spec(name, package.__path__)):
        return False
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
        if origin == local.origin:  # The caller imported it, and may have set its globals.
            return False
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    if origin in (None, local.origin):
        return True
    is_installed = {"site-packages", "dist-packages"} & set(Path(origin).parts)
    return not is_installed and local.origin not in (None, package.__file__)
