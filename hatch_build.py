"""Compiles the run-time's C whenever a wheel is built, an editable one too."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_RUNTIME = "patches/zeroize_patches/runtime"


class RuntimeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        subprocess.run([sys.executable, Path(self.root, _RUNTIME, "build.py")], check=True)
        build_data["artifacts"].append(f"/{_RUNTIME}/built/")  # else left out, as git ignores it
