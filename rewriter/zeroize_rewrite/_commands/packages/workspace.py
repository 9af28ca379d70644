"""The temporary folder that holds one package's unpacked members and their replacements."""

from itertools import count
from pathlib import Path

from .limits import Quota


class Workspace:
    def __init__(self, folder: Path, quota: Quota) -> None:
        self.quota = quota
        self.search_quota = Quota(quota.max_gib)  # for packed files that are only examined; passing it is a gap
        self._paths = (folder / str(number) for number in count())

    def new_path(self) -> Path:
        return next(self._paths)

    def keep(self, content: bytes) -> Path:
        path = self.new_path()
        path.write_bytes(content)
        return path
