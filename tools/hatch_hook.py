"""Adds the extension modules to the wheel that hatchling builds for pip.

GOPTIM_PLATFORM, a key of cross.PLATFORMS, makes it a portable wheel for that platform.
"""

import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatchling loads this file by its path, outside any package.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools import cross, native
from tools.process import BuildError


class ExtensionHook(BuildHookInterface):  # type: ignore[type-arg]  # its parameters vary by version
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            self._add_extension(version, build_data)
        except BuildError as error:
            sys.exit(f"error: {error}")  # a traceback would bury the advice

    def _add_extension(self, version: str, build_data: dict[str, Any]) -> None:
        platform = os.environ.get("GOPTIM_PLATFORM")
        target = cross.target(platform) if platform else dataclasses.replace(native.host(), strict=False)
        build_data.update(pure_python=False, tag=target.wheel_tag)
        if version == "editable":
            native.build_extension(target)
            return
        self._scratch = tempfile.TemporaryDirectory()  # removed with the hook, after the wheel is written
        for extension in native.build_extension(target, Path(self._scratch.name)):
            build_data["force_include"][str(extension)] = f"goptim/{extension.name}"
