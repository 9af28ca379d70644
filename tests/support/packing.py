"""Makes small packages of each kind, with the standard library and the formats' own tools."""

import base64
import gzip
import hashlib
import io
import json
import os
import signal
import stat
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest
from zeroize_rewrite._cli import main

from .building import INCLUDES, tool

WRITING_EVENTS = ("os.link", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "os.chown", "os.utime")
SONAME = "libvendor.so.1"
LOADER = "lib64/ld-linux-x86-64.so.2"
SYSTEM = "usr/lib/x86_64-linux-gnu"
OCI = "application/vnd.oci.image."
TIME = 1_600_000_000


@dataclass(frozen=True)
class Item:
    """A member of a tar archive that is more than a plain file."""

    content: bytes = b""
    header: dict = field(default_factory=dict)


def symlink(target):
    return Item(header={"type": tarfile.SYMTYPE, "linkname": target})


def hard_link(target):
    return Item(header={"type": tarfile.LNKTYPE, "linkname": target})


def folder(**header):
    return Item(header={"type": tarfile.DIRTYPE, "mode": 0o755} | header)


def program(content, **header):
    return Item(content, {"mode": 0o755} | header)


class Binaries:
    """The content of sample programs and libraries."""

    def __init__(self, workshop):
        self._workshop = workshop

    def compile(self, source, *flags, compiler="gcc"):
        def make(directory):
            tool(
                compiler,
                "-O2",
                "-fPIC",
                *INCLUDES,
                "-xc",
                "-",
                "-xnone",
                *flags,
                "-o",
                "out",
                input=source,
                cwd=directory,
            )
            return directory / "out"

        return self._workshop.once("packed", (source, flags, compiler), make)

    def library(self, *flags, soname=SONAME, source='#include "app_vendor.c"', compiler="gcc"):
        return self.compile(source, "-shared", f"-Wl,-soname,{soname}", *flags, compiler=compiler)

    @property
    def vendor(self):
        """It has crypto, and leaves the secret on the stack."""
        return self.library().read_bytes()

    @property
    def plain(self):
        return self.library(soname="libplain.so", source="int add(int a, int b) { return a + b; }").read_bytes()

    @property
    def main(self):
        """Calls the vendor's library, or the one that it is given, and waits."""
        return self.compile('#include "app_main.c"', "-Wl,--no-as-needed", self.library()).read_bytes()

    @property
    def opener(self):
        return self.compile('#include "app_main.c"')

    def for_arm(self):
        return self.vendor[:18] + (183).to_bytes(2, "little") + self.vendor[20:]

    def system(self, *names):
        """This machine's C library in a tree with a merged /usr, whose loader is behind an absolute link."""
        libraries = ("ld-linux-x86-64.so.2", "libc.so.6", *names)
        return {
            "lib": symlink("usr/lib"),
            LOADER: symlink("/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2"),
            **{f"{SYSTEM}/{name}": program(Path("/", SYSTEM, name).read_bytes()) for name in libraries},
        }


@pytest.fixture
def binaries(workshop):
    return Binaries(workshop)


@pytest.fixture
def command(capfd, tmp_path, monkeypatch, workshop):
    """Runs the command line in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(workshop.root / "cache"))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)

    def command(*words, code=0):
        capfd.readouterr()
        result = main([*map(str, words)])
        out, err = capfd.readouterr()
        assert result == code, out + err
        return out + err

    return command


def read_report(path="report.json"):
    return json.loads(Path(path).read_text())


def outcomes(path="report.json"):
    return {member["path"]: member["outcome"] for member in read_report(path)["members"]}


def is_hardened(content):
    return b"zeroize-rewrite " in content


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def tar(members, form=tarfile.PAX_FORMAT):
    """`members` are pairs or a dict, of names and of bytes or an Item."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as archive:
        for name, member in members.items() if isinstance(members, dict) else members:
            item = member if isinstance(member, Item) else Item(member)
            header = tarfile.TarInfo(name)
            for key, value in {"size": len(item.content), "mtime": TIME, **item.header}.items():
                setattr(header, key, value)
            archive.addfile(header, io.BytesIO(item.content))
    return stream.getvalue()


def tar_headers(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        fields = "name", "type", "mode", "uid", "gid", "uname", "gname", "mtime", "linkname", "pax_headers"
        return [{name: getattr(header, name) for name in fields} for header in archive]


def tar_member(content, name):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return archive.extractfile(name).read()


def unpacked(path, members):
    Path(path).mkdir(parents=True)
    subprocess.run(["tar", "-xp", "-C", path], input=tar(members), check=True)
    return Path(path)


def zipped(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            header = zipfile.ZipInfo(name, (2020, 2, 2, 2, 2, 2))
            header.external_attr = (stat.S_IFREG | (0o755 if ".so" in name else 0o644)) << 16
            archive.writestr(header, content, zipfile.ZIP_STORED if name.endswith(".jar") else zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def zip_member(content, name):
    return zipfile.ZipFile(io.BytesIO(content)).read(name)


def record_line(name, content):
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    quoted = f'"{name}"' if "," in name else name
    return f"{quoted},sha256={digest},{len(content)}\r\n"


def with_dist_info(members):
    members = members | {
        "acme-1.2.dist-info/METADATA": b"Metadata-Version: 2.1\nName: acme\nVersion: 1.2\n\nName: other\n",
        "acme-1.2.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n",
    }
    record = "".join(record_line(name, content) for name, content in members.items())
    return members | {"acme-1.2.dist-info/RECORD": f"{record}acme-1.2.dist-info/RECORD,,\r\n".encode()}


def saved(name, content):
    Path(name).write_bytes(content)
    return Path(name)


def wheel(members):
    return saved("acme-1.2-py3-none-linux_x86_64.whl", zipped(with_dist_info(members)))


def md5sums(members):
    lines = (f"{hashlib.md5(each).hexdigest()}  {name}\n" for name, each in members.items() if isinstance(each, bytes))
    return "".join(lines).encode()


def deb(members, compression="xz"):
    control = b"Package: acme\nVersion: 1:2.0-3\nArchitecture: amd64\nMaintainer: A <a@example.org>\n"
    control += b"Installed-Size: 100\nDescription: x\n Version: 9\n"
    source = unpacked(
        f"source-{compression}", members | {"DEBIAN/control": control, "DEBIAN/md5sums": md5sums(members)}
    )
    tool("dpkg-deb", f"-Z{compression}", "--build", source, "acme.deb")
    return Path("acme.deb")


def snapshot(root, without=None):
    """All that a folder holds: each name's kind, mode, owner, content, time, attributes and hard links."""
    found, first_name = {}, {}
    for path in sorted(path for path in Path(root).rglob("*") if without not in path.parts):
        status, name = path.lstat(), str(path.relative_to(root))
        found[name] = {"mode": status.st_mode, "owner": (status.st_uid, status.st_gid)}
        if path.is_symlink():
            found[name]["target"] = os.readlink(path)
        elif path.is_file():
            found[name] |= {
                "sha256": sha256(path.read_bytes()),
                "time": status.st_mtime_ns,
                "attributes": {key: os.getxattr(path, key) for key in os.listxattr(path)},
                "same as": first_name.setdefault(status.st_ino, name),
            }
    return found


def differences(before, after):
    """For each name, the facts that differ."""
    changed = {name for name in {*before, *after} if before.get(name) != after.get(name)}
    return {
        name: [key for key in before[name] if before[name][key] != after[name].get(key)]
        if name in before and name in after
        else "added or removed"
        for name in changed
    }


class Layout:
    """An OCI image layout, written by hand so that it can hold what the tools would not make."""

    def __init__(self, path="image"):
        self.path = Path(path)

    def blob(self, media_type, content, **more):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (self.path / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        (self.path / "blobs/sha256" / sha256(content)).write_bytes(content)
        return {"mediaType": media_type, "digest": f"sha256:{sha256(content)}", "size": len(content), **more}

    def image(self, *layers, architecture="amd64", env=(), compression="gzip"):
        archives = [tar(layer) for layer in layers]
        packers = {
            "gzip": lambda content: gzip.compress(content, 1, mtime=0),
            "zstd": lambda content: subprocess.run(["zstd"], input=content, capture_output=True, check=True).stdout,
        }
        platform = {"os": "linux", "architecture": architecture}
        config = platform | {
            "created": "2020-02-02T02:02:02Z",
            "config": {"Env": ["PATH=/bin", *env], "Labels": {"maker": "acme"}},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256(each)}" for each in archives]},
            "history": [{"created_by": "a test"} for _ in archives],
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": OCI + "manifest.v1+json",
            "config": self.blob(OCI + "config.v1+json", config),
            "layers": [self.blob(f"{OCI}layer.v1.tar+{compression}", packers[compression](each)) for each in archives],
        }
        return self.blob(manifest["mediaType"], manifest, platform=platform)

    def artifact(self, artifact_type, subject=None):
        manifest = {
            "schemaVersion": 2,
            "config": self.blob("application/vnd.oci.empty.v1+json", {}),
            "layers": [self.blob(artifact_type, b"statement")],
        }
        return self.blob(OCI + "manifest.v1+json", manifest | ({"subject": subject} if subject else {}))

    def nested(self, *descriptors):
        return self.blob(OCI + "index.v1+json", {"schemaVersion": 2, "manifests": descriptors})

    def finish(self, first, *others):
        (self.path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        tagged = first | {"annotations": {"org.opencontainers.image.ref.name": "v1"}}
        (self.path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [tagged, *others]}))
        return self.path

    def content(self, descriptor):
        content = (self.path / "blobs" / descriptor["digest"].replace(":", "/")).read_bytes()
        assert (f"sha256:{sha256(content)}", len(content)) == (descriptor["digest"], descriptor["size"])
        return content

    def document(self, descriptor):
        return json.loads(self.content(descriptor))

    @property
    def index(self):
        return json.loads((self.path / "index.json").read_text())["manifests"]


def is_killed(action, step):
    """Runs the action in a child, which gets SIGKILL just before its nth change to a file."""
    child = os.fork()
    if child:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    steps = count()

    def watch(event, arguments):
        is_change = event in WRITING_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        action()
        os._exit(0)
    finally:
        os._exit(1)
