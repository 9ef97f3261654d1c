"""Builds the wheel with scikit-build-core, and with MLX's headers and library wherever MLX has a wheel of its own.

pyproject.toml cannot ask for that: no marker tells the version of glibc or macOS, and an older one would fail to build.
"""

import platform
import re
from pathlib import Path
from typing import Any

from scikit_build_core import build


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)


def is_at_least(version: str, *wanted: int) -> bool:
    return tuple(map(int, re.findall(r"\d+", version))) >= wanted


def mlx_package() -> str | None:
    """The part of MLX that is not Python, if there is one for this machine."""
    if platform.system() == "Darwin":
        return "mlx-metal" if platform.machine() == "arm64" and is_at_least(platform.mac_ver()[0], 14) else None
    library, version = platform.libc_ver()
    has_wheel = platform.machine() in {"x86_64", "aarch64"} and library == "glibc" and is_at_least(version, 2, 35)
    return "mlx-cpu" if has_wheel else None


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    version = re.findall(r'"mlx\[cpu\]==(.+?)"', Path("pyproject.toml").read_text())[0]
    package = mlx_package()
    return build.get_requires_for_build_wheel(config_settings) + ([f"{package}=={version}"] if package else [])
