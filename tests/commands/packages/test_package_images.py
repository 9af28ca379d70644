"""Container images: one more layer, which umoci and skopeo accept, and whose programs leave no secret."""

import gzip
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from support import packing
from support.building import tool
from support.packing import (
    SONAME,
    SYSTEM,
    Item,
    Layout,
    binaries,
    command,
    differences,
    is_hardened,
    outcomes,
    program,
    read_report,
    snapshot,
    symlink,
)
from support.process_memory import secrets_left

__all__ = ["binaries", "command"]
REPORT = "--report", "report.json"
FREES_A_SECRET = """
#include <stdlib.h>
#include <unistd.h>
#include "secret.h"
int main(void) {
    unsigned long *volatile block = malloc(512), *volatile neighbour = malloc(512);
    secret_to_memory(block, 64);
    free(block);
    char byte;
    return !neighbour || write(1, "done\\n", 5) != 5 || read(0, &byte, 1);
}"""
SETS_VARIABLES = """
#include <unistd.h>
int main(int count, char **words) {
    char *program[] = {words[count - 1], 0};
    words[count - 1] = 0;
    return execve(*program, program, words + 1);
}"""
WIPE = "/usr/lib/zeroize-rewrite/loader/x86_64/zeroize-wipe.so"


def unpack(image, bundle):
    """The root file system, as umoci makes it."""
    tool("umoci", "unpack", *(["--rootless"] if os.geteuid() else []), "--image", f"{image}:v1", bundle)
    return Path(bundle, "rootfs")


def left_by(root, name):
    """In a process of the image, with the image's environment."""
    environment = json.loads((root.parent / "config.json").read_text())["process"]["env"]
    enter = ["unshare", "--map-root-user"] if os.geteuid() else []
    # The variables are set once inside, since they name files there.
    return secrets_left(
        *enter, shutil.which("chroot", path="/usr/sbin:/usr/bin"), root, "/bin/enter", *environment, name
    )


@pytest.fixture
def base(binaries):
    return {
        "bin/enter": program(binaries.compile(SETS_VARIABLES, "-static", "-s", compiler="musl-gcc").read_bytes()),
        "bin/frees": program(binaries.compile(FREES_A_SECRET).read_bytes()),
    }


@pytest.fixture
def service(binaries, base):
    """Its second layer reaches the libraries through the link /lib, as a Debian package does."""
    own = {
        "lib/x86_64-linux-gnu/libvendor.so.1.0": Item(binaries.vendor, {"mode": 0o555, "uid": 70, "gid": 71}),
        f"lib/x86_64-linux-gnu/{SONAME}": symlink("libvendor.so.1.0"),
        "srv/": packing.folder(mode=0o2750, uid=70, gid=71),
        "srv/twin": packing.hard_link("lib/x86_64-linux-gnu/libvendor.so.1.0"),
        "bin/main": program(binaries.main),
    }
    return base | binaries.system("libpthread.so.0"), own


def small(binaries):
    """For tests of the documents. Without a loader it needs --no-heap-wipe."""
    return {"opt/v.so": binaries.vendor}


def last_layer(path):
    layout = Layout(path)
    return gzip.decompress(layout.content(layout.document(layout.index[0])["layers"][-1]))


def environment(path):
    layout = Layout(path)
    return layout.document(layout.document(layout.index[0])["config"])["config"]["Env"]


def test_umoci_unpacks_an_image_whose_programs_leave_nothing(command, service):
    layout = Layout()
    stock = layout.finish(layout.image(*service))
    assert "added one layer to 1 image; it wipes freed memory" in command(stock, "-o", "out", *REPORT)
    before, after = unpack(stock, "before"), unpack("out", "after")
    for name in ("/bin/main", "/bin/frees"):
        assert left_by(before, name) > 0
        assert left_by(after, name) == 0
    changed = differences(snapshot(before), snapshot(after))
    assert {name: facts for name, facts in changed.items() if "zeroize-rewrite" not in name} == {
        f"{SYSTEM}/libvendor.so.1.0": ["sha256"],
        "srv/twin": ["sha256"],
        "etc": "added or removed",
        "etc/ld.so.preload": "added or removed",
    }
    # An overlay would give a folder that the layer does not state to root.
    headers = {header["name"]: header for header in packing.tar_headers(last_layer("out"))}
    assert [headers["srv"][key] for key in ("mode", "uid", "gid")] == [0o2750, 70, 71] and "lib" not in headers
    copy = Layout("out")
    manifest, stock_manifest = copy.document(copy.index[0]), layout.document(layout.index[0])
    assert manifest["layers"][:-1] == stock_manifest["layers"]
    config = copy.document(manifest["config"])
    assert (len(config["history"]), config["config"]["Labels"]) == (3, {"maker": "acme"})
    (image,) = read_report()["images"]
    assert (image["input_id"], image["output_id"]) == (stock_manifest["config"]["digest"], manifest["config"]["digest"])

    command(stock, "-o", "again")
    assert copy.index == Layout("again").index
    assert "wrote twice, unchanged" in command("out", "-o", "twice")
    assert snapshot("twice") == snapshot("out")


def test_the_heap_wipe_loads_without_libpthread_and_in_front_of_an_allocator(command, binaries, base):
    allocator = "libmimalloc.so.2"
    needed = subprocess.check_output(["ldd", f"/{SYSTEM}/{allocator}"], text=True).split()
    names = [name for name in needed if name.startswith("lib") and name != "libpthread.so.0"]
    layout = Layout()
    files = base | binaries.system(allocator, *names) | {"etc/ld.so.preload": Item(b"# none\n", {"mode": 0o664})}
    stock = layout.finish(layout.image(files, env=[f"LD_PRELOAD={allocator}"]))
    command(stock, "-o", "out", "--drop", "lib*")
    assert f"LD_PRELOAD={WIPE} {allocator}" in environment("out")
    after = unpack("out", "after")
    assert left_by(unpack(stock, "before"), "/bin/frees") > 0 and left_by(after, "/bin/frees") == 0
    preloads = after / "etc/ld.so.preload"
    assert preloads.read_text().endswith("\n# none\n") and preloads.stat().st_mode & 0o777 == 0o664


def test_a_32_bit_program_starts_without_a_warning(command, binaries, base):
    source = '#include "app_main.c"\nint vendor_encrypt(void) { return 1; }'
    files = base | binaries.system("libpthread.so.0")
    files["usr/lib/ld-linux.so.2"] = program(Path("/lib/ld-linux.so.2").read_bytes())
    files["usr/lib32/libc.so.6"] = program(Path("/usr/lib32/libc.so.6").read_bytes())
    files["bin/old"] = program(binaries.compile(source, "-m32").read_bytes())
    layout = Layout()
    command(layout.finish(layout.image(files)), "-o", "out")
    after = unpack("out", "after")
    assert left_by(after, "/bin/old") == left_by(after, "/bin/frees") == 0


def test_an_image_for_musl(command, binaries, base):
    library = binaries.library(compiler="musl-gcc")
    main = binaries.compile('#include "app_main.c"', "-Wl,--no-as-needed", library, compiler="musl-gcc")
    files = base | {
        "lib/ld-musl-x86_64.so.1": program(Path("/lib/ld-musl-x86_64.so.1").read_bytes()),
        f"usr/lib/{SONAME}": library.read_bytes(),
        "bin/main": program(main.read_bytes()),
        "bin/frees": program(binaries.compile(FREES_A_SECRET, compiler="musl-gcc").read_bytes()),
    }
    layout = Layout()
    stock = layout.finish(layout.image(files))
    command(stock, "-o", "out")
    before, after = unpack(stock, "before"), unpack("out", "after")
    for name in ("/bin/main", "/bin/frees"):
        assert left_by(before, name) > 0
        assert left_by(after, name) == 0


def test_python_is_made_to_use_malloc(command, binaries):
    module = binaries.library(soname="m.so", source="void _Py_Dealloc(void); void f(void) { _Py_Dealloc(); }")
    files = {"lib/ld-musl-x86_64.so.1": b"", "m.so": module.read_bytes()}
    layout = Layout()
    command(layout.finish(layout.image(files)), "-o", "out")
    assert environment("out") == ["PATH=/bin", f"LD_PRELOAD={WIPE}", "PYTHONMALLOC=malloc"]
    stock = layout.finish(layout.image(files, env=["PYTHONMALLOC=pymalloc"]))
    assert "the image sets PYTHONMALLOC" in command(stock, "-o", "own", code=1)
    assert "PYTHONMALLOC=pymalloc" in environment("own")


def test_php_is_made_to_use_malloc(command, binaries):
    php = binaries.library(soname="libphp.so", source="void _efree(void) {}")
    files = {"lib/ld-musl-x86_64.so.1": b"", "libphp.so": php.read_bytes()}
    layout = Layout()
    command(layout.finish(layout.image(files)), "-o", "out")
    assert environment("out")[-2:] == ["USE_ZEND_ALLOC=0", "USE_TRACKED_ALLOC=1"]
    stock = layout.finish(layout.image(files, env=["USE_ZEND_ALLOC=1"]))
    assert "the image sets USE_ZEND_ALLOC" in command(stock, "-o", "own", code=1)


def test_an_allocator_inside_a_program_is_a_gap_unless_that_is_dropped(command, binaries):
    server = binaries.compile("void _mi_malloc_generic(void) {} int main(void) {}")
    layout = Layout()
    stock = layout.finish(layout.image({"lib/ld-musl-x86_64.so.1": b"", "bin/server": program(server.read_bytes())}))
    assert "mimalloc, inside server" in command(stock, "-o", "out", code=1)
    assert "note: in a dropped file, an allocator" in command(stock, "--drop", "server", "-o", "dropped")
    command(stock, "--no-heap-wipe", "-o", "unwiped")


def test_an_allocator_with_symbols_is_wiped_in_an_image(command, binaries):
    source = '#include "own_allocator.c"'
    server = binaries.compile(source, "-fno-builtin", "-w", "-l:libtcmalloc_minimal.a", "-lstdc++", "-lm")
    layout = Layout()
    stock = layout.finish(layout.image({"lib/ld-musl-x86_64.so.1": b"", "bin/server": program(server.read_bytes())}))
    command(stock, "-o", "out")
    before, after = (
        subprocess.check_output(each).split()[1::2] for each in (server, unpack("out", "after") / "bin/server")
    )
    assert b"0" not in before and after == [b"0"] * len(before)


def test_the_heap_wipe_is_left_out_where_it_cannot_load(command, binaries):
    layout = Layout()
    assert "heap is not wiped: it has neither" in command(
        layout.finish(layout.image(small(binaries))), "-o", "a", code=1
    )
    sanitizer = binaries.library(soname="libasan.so.8", source="void __asan_init(void) {}")
    sanitized = binaries.compile("int main(void) {}", "-Wl,--no-as-needed", sanitizer).read_bytes()
    stock = layout.finish(layout.image(small(binaries) | {"lib/ld-musl-x86_64.so.1": b"", "bin/test": sanitized}))
    assert "AddressSanitizer" in command(stock, "-o", "b", code=1)
    assert [header["name"] for header in packing.tar_headers(last_layer("b"))] == ["opt", "opt/v.so"]


def test_a_static_program_with_crypto_is_a_gap(command, binaries):
    source = '#include "app_vendor.c"\nint main(void) { return vendor_encrypt(); }'
    static = binaries.compile(source, "-static", "-s", compiler="musl-gcc").read_bytes()
    layout = Layout()
    stock = layout.finish(layout.image({"lib/ld-musl-x86_64.so.1": b"", "bin/signer": program(static)}))
    assert "linked statically: signer" in command(stock, "--dry-run", code=1)
    command(stock, "--dry-run", "--drop", "signer")


def test_only_what_the_layers_leave_is_hardened(command, binaries, tmp_path):
    vendor = binaries.vendor
    lower = {
        **dict.fromkeys(["removed.so", "gone/v.so", "opaque/old.so", "opaque/sub/old.so", "replaced.so"], vendor),
        **dict.fromkeys(["stays.so", "becomes-file/v.so", "pair-a.so", "again.so"], vendor),
        "pair-b.so": packing.hard_link("pair-a.so"),
        "up": symlink(f"../../..{tmp_path}"),
    }
    upper = [
        (".wh.removed.so", b""),
        (".wh.gone", b""),
        ("opaque/sub/new.so", vendor),
        ("opaque/.wh..wh..opq", b""),
        ("replaced.so", binaries.plain),
        ("becomes-file", b""),
        ("becomes-file/.wh.v.so", b""),
        ("pair-a.so", binaries.plain),
        ("again.so", vendor),
        (".wh.again.so", b""),
        ("/absolute.so", vendor),
        ("up/inside.so", vendor),
    ]
    layout = Layout()
    stock = layout.finish(layout.image(lower, upper))
    command(stock, "-o", "out", "--no-heap-wipe", *REPORT)
    root = unpack("out", "after")
    expected = {"stays.so", "opaque/sub/new.so", "pair-b.so", "again.so", "absolute.so", f"{tmp_path}/inside.so"[1:]}
    assert set(outcomes()) == expected and not Path("inside.so").exists()
    changed = differences(snapshot(unpack(stock, "before")), snapshot(root))
    assert changed == {name: ["sha256"] for name in expected}
    assert all(is_hardened((root / name).read_bytes()) for name in expected)


def test_an_index_of_several_platforms_with_attestations(command, binaries):
    layout = Layout()
    ours, arm = (
        layout.image(small(binaries), compression="zstd"),
        layout.image({"v.so": binaries.for_arm()}, architecture="arm64"),
    )
    never_pulled = arm | {"digest": "sha256:" + "0" * 64, "platform": {"os": "linux", "architecture": "s390x"}}
    of_ours, of_arm = (
        layout.artifact(f"application/vnd.in-toto+json;{each['digest']}")
        | {"annotations": {"vnd.docker.reference.digest": each["digest"]}}
        for each in (ours, arm)
    )
    printed = command(
        layout.finish(layout.nested(arm, ours, never_pulled, of_ours, of_arm)), "-o", "out", "--no-heap-wipe"
    )
    assert "linux/arm64 stay as they are" in printed and "attestations of the stock image were left out" in printed
    copy = Layout("out")
    first, renewed, *rest = copy.document(copy.index[0])["manifests"]
    assert [first, *rest] == [arm, never_pulled, of_arm] and renewed["platform"] == ours["platform"]
    tool("skopeo", "--insecure-policy", "copy", "--override-arch=amd64", "oci:out:v1", "oci:one:v1")
    assert is_hardened(packing.tar_member(last_layer("one"), "opt/v.so"))


@pytest.mark.parametrize("way", ["subject", "tag", "kind"])
def test_a_signed_image_needs_the_users_word(command, binaries, way):
    layout = Layout()
    image = layout.nested(layout.image(small(binaries)))
    annotations = {
        "subject": {},
        "tag": {"org.opencontainers.image.ref.name": image["digest"].replace(":", "-") + ".sig"},
        "kind": {"kind": "dev.cosignproject.cosign/sigs"},
    }
    signature = layout.artifact(
        "application/jose+json;notary" if way == "subject" else "a/b", image if way == "subject" else None
    )
    stock = layout.finish(image, signature | {"annotations": annotations[way]})
    assert f"it is signed ({signature['digest']})" in command(stock, "-o", "out", "--no-heap-wipe", code=2)
    assert "no longer signed" in command(stock, "-o", "out", "--no-heap-wipe", "--drop-signatures")
    assert len(Layout("out").index) == 1


@pytest.mark.parametrize("kind", ["oci-archive", "docker-archive", "both"])
def test_an_archive_of_an_image(command, binaries, kind):
    layout = Layout()
    image = layout.image(small(binaries))
    stock = layout.finish(image)
    if kind == "both":  # as Docker has saved an image since version 25
        manifest = layout.document(image)
        config, layer = (
            "blobs/" + each["digest"].replace(":", "/") for each in (manifest["config"], *manifest["layers"])
        )
        (stock / "manifest.json").write_text(
            json.dumps([{"Config": config, "Layers": [layer], "RepoTags": ["acme:v1"]}])
        )
        tool("tar", "-cf", "a.tar", "-C", stock, ".")
    else:
        tool("skopeo", "--insecure-policy", "copy", f"oci:{stock}:v1", f"{kind}:a.tar:example.org/acme:v1")
    for output in ("out.tar", "again.tar"):
        command("a.tar", "-o", output, "--no-heap-wipe", *REPORT)
    assert Path("out.tar").read_bytes() == Path("again.tar").read_bytes()
    assert (read_report()["kind"], read_report()["package_version"], len(outcomes())) == ("image", "v1", 1)
    with tarfile.open("out.tar") as archive:
        assert len(archive.getnames()) == len(set(archive.getnames()))
    for transport in ["oci-archive", "docker-archive"] if kind == "both" else [kind]:
        tool("skopeo", "--insecure-policy", "copy", f"{transport}:out.tar", f"oci:{transport}:v1")
        assert is_hardened((unpack(transport, f"{transport}-bundle") / "opt/v.so").read_bytes())


def test_an_image_in_dockers_media_types_gets_a_layer_in_them(command, binaries):
    layout = Layout()
    manifest = layout.document(layout.image(small(binaries)))
    manifest["mediaType"] = "application/vnd.docker.distribution.manifest.v2+json"
    manifest["config"]["mediaType"] = "application/vnd.docker.container.image.v1+json"
    manifest["layers"][0]["mediaType"] = "application/vnd.docker.image.rootfs.diff.tar.gzip"
    command(layout.finish(layout.blob(manifest["mediaType"], manifest)), "-o", "out", "--no-heap-wipe")
    copy = Layout("out")
    assert len({layer["mediaType"] for layer in copy.document(copy.index[0])["layers"]}) == 1


def test_an_image_that_umoci_made(command, binaries):
    packing.unpacked("files", {"a.so": binaries.vendor, "z": b"ends the layer in the middle of a block"})
    tool("umoci", "init", "--layout", "image")
    tool("umoci", "new", "--image", "image:v1")
    tool("umoci", "insert", "--rootless", "--image", "image:v1", "files", "/opt")
    command("image", "-o", "out", "--no-heap-wipe")
    assert differences(snapshot(unpack("image", "before")), snapshot(unpack("out", "after"))) == {
        "opt/a.so": ["sha256"]
    }


def test_a_layout_in_place(command, binaries):
    layout = Layout()
    stock = layout.finish(layout.image(small(binaries)))
    before = snapshot(stock)
    command(stock, "-o", "out", "--no-heap-wipe")
    for _ in range(2):
        command(stock, "--in-place", "--no-heap-wipe")
        assert layout.index == Layout("out").index and is_hardened(last_layer(stock))
        assert "is current" in command("status", stock)
    command("restore", stock)
    assert snapshot(stock) == before


def test_an_image_that_cannot_be_used(command, binaries):
    def refusal(first):
        printed = command(layout.finish(first), "-o", "out", code=2)
        assert not Path("out").exists()
        return printed

    layout = Layout()
    assert "no image for linux/amd64, only for linux/arm64" in refusal(layout.image({}, architecture="arm64"))
    assert "leads outside" in refusal(layout.image({"../x": b""}))
    assert "leads outside" in refusal(layout.image({"a/.wh...": b""}))
    assert "index.json cannot be read" in refusal(layout.image({}) | {"digest": "sha256:../../../etc/passwd"})
    image = layout.image(small(binaries))
    tool("zip", "-qr", "../a.zip", ".", cwd=layout.finish(image))
    assert "it holds a container image" in command("a.zip", code=2)
    layer = layout.path / "blobs" / layout.document(image)["layers"][0]["digest"].replace(":", "/")
    layer.write_bytes(gzip.compress(packing.tar({})))
    assert "does not have that digest" in refusal(image)
    layer.unlink()
    assert "is missing" in refusal(image)
