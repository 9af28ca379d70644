"""A folder. Its copy keeps owners, modes, times, attributes, links and devices."""

import errno
import os
import shutil
import stat
import subprocess
from pathlib import Path

from zeroize_rewrite._commands.packages.tree import Changes
from zeroize_rewrite._errors import InputError

from .container import Container


class FolderContainer(Container):
    def write(self, changes: Changes, target: Path) -> None:
        command = ["cp", "--archive", "--one-file-system", "--reflink=auto", "--", str(self.tree.folder), str(target)]
        copied = subprocess.run(command, capture_output=True, check=False)
        if copied.returncode:
            reason = os.fsdecode(copied.stderr).partition("\n")[0]
            raise InputError(f"{self.tree.folder}: it cannot be copied ({reason}); use --in-place, or run as root")
        for names, content in self.tree.grouped(changes):
            assert content, "no member of a folder is ever removed"
            stock, new = self.tree.folder / names[0], target / names[0]
            if names[0] in self.tree.by_name:
                new.chmod(stat.S_IRUSR | stat.S_IWUSR)
                shutil.copyfile(content, new)  # into the same inode, which keeps its hard links and its owner
                copy_attributes(stock, new)
            else:
                new.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(content, new)


def copy_attributes(stock: Path, new: Path) -> None:
    """Set the content and the owner first, since a change to either clears setuid and capabilities."""
    status = stock.stat()
    try:
        names = os.listxattr(stock)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = []
    for name in names:
        value = os.getxattr(stock, name)
        if name not in os.listxattr(new) or os.getxattr(new, name) != value:
            os.setxattr(new, name, value)
    is_same_owner = (new.stat().st_uid, new.stat().st_gid) == (status.st_uid, status.st_gid)
    # A copy that belongs to someone else must not run with that one's rights.
    new.chmod(stat.S_IMODE(status.st_mode) & ~(0 if is_same_owner else stat.S_ISUID | stat.S_ISGID))
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
