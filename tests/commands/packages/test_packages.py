"""Wheels, jars, npm tarballs, .debs, archives and folders: what is hardened, and that all else stays."""

import base64
import bz2
import gzip
import hashlib
import json
import lzma
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import jsonschema
import pytest
from support import packing
from support.browser import browse
from support.building import ROOT, tool
from support.hostile_names import HOSTILE, SHOWN
from support.packing import (
    SONAME,
    SYSTEM,
    Item,
    binaries,
    command,
    differences,
    is_hardened,
    outcomes,
    read_report,
    saved,
    sha256,
    snapshot,
    zip_member,
)
from support.process_memory import secrets_left
from zeroize_rewrite import InputError, Options, PackageReport, rewrite, rewrite_package

__all__ = ["binaries", "command"]
REPORT = "--report", "report.json"
PACKAGE_JSON = b'{"name": "acme", "version": "3.0.0"}'
ENCRYPTS_AND_WAITS = """
int main(void) {
    int (*volatile encrypt)(void) = vendor_encrypt;
    char byte;
    return encrypt() != 1 || write(1, "done\\n", 5) != 5 || read(0, &byte, 1);
}"""
DEEP_HELPER = "int helper(void) { volatile char frame[%d]; frame[0] = 0; return frame[0]; }"


def assert_protected(binaries, stock, hardened):
    assert secrets_left(binaries.opener, saved("stock.so", stock).absolute()) > 0
    assert secrets_left(binaries.opener, Path(hardened).absolute()) == 0


def zip_headers(path):
    fields = "filename", "date_time", "external_attr", "create_system", "compress_type", "extra", "comment"
    return [[getattr(member, name) for name in fields] for member in zipfile.ZipFile(path).infolist()]


def test_a_wheel_installs_and_its_record_is_true(command, binaries):
    members = {"acme/__init__.py": b"", "acme/_a,b.so": binaries.vendor, "acme/plain.so": binaries.plain}
    stock = packing.wheel(members)
    printed = command(stock, *REPORT)
    assert printed.startswith("Hardened 1 file in acme 1.2: every entry point is covered")
    copy = Path("hardened", stock.name)
    assert zip_headers(copy) == zip_headers(stock)
    hardened = zip_member(copy.read_bytes(), "acme/_a,b.so")
    expected = packing.with_dist_info(members | {"acme/_a,b.so": hardened})
    assert {name: zip_member(copy.read_bytes(), name) for name in expected} == expected
    tool(sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-compile", "--target", "site", copy)
    assert_protected(binaries, binaries.vendor, "site/acme/_a,b.so")


def test_the_report_holds_the_package_and_each_members_own_report(command, binaries):
    stock = packing.wheel({"acme/vendor.so": binaries.vendor, "acme/plain.so": binaries.plain})
    command(stock, "-o", "out/", *REPORT)
    report, copy = read_report(), Path("out", stock.name).read_bytes()
    schemas = {name: json.loads((ROOT / f"docs/schema/{name}.json").read_text()) for name in ("package", "rewrite")}
    jsonschema.validate(report, schemas["package"])
    assert [report[key] for key in ("kind", "package_name", "package_version", "examined")] == [
        "wheel",
        "acme",
        "1.2",
        2,
    ]
    assert (report["input"]["sha256"], report["output"]["sha256"]) == (sha256(stock.read_bytes()), sha256(copy))
    assert report["renewed"] == ["acme-1.2.dist-info/RECORD"]
    (member,) = report["members"]
    jsonschema.validate(member["report"], schemas["rewrite"])
    assert member["report"]["input"]["path"] == f"{stock}!/acme/vendor.so"
    assert member["report"]["output"]["path"] == f"out/{stock}!/acme/vendor.so"
    assert member["report"]["output"]["sha256"] == sha256(zip_member(copy, "acme/vendor.so"))
    assert member["report"]["written"]
    assert "/zeroize-" not in json.dumps(report["members"]).replace("zeroize-rewrite/", "")


def test_a_members_name_is_only_text(command, binaries, tmp_path):
    name = HOSTILE.replace("/", "")
    printed = command(packing.wheel({name: binaries.vendor, "z.so": binaries.for_arm()}), "--report", "page.html")
    assert "\x1b" not in printed and "\u202e" not in printed
    steps = """
        seen.names = cells("members", 1); seen.outcomes = cells("members", 2); seen.title = one("h1").textContent;
        all("#members tbody button")[1].click(); seen.detail = one("#detail").textContent;
        seen.foreign = all("img, [src], [href], main script").length;"""
    seen = browse(tmp_path, Path("page.html").read_bytes(), steps)
    assert (seen["names"], seen["outcomes"]) == ([SHOWN.replace("/", ""), "z.so"], ["hardened", "foreign"])
    assert (seen["title"], seen["foreign"]) == ("acme 1.2", 0)
    assert "64-bit Arm" in seen["detail"]


def test_a_member_gets_the_bytes_that_it_would_get_alone_with_or_without_the_cache(command, binaries):
    stock = packing.wheel({SONAME: binaries.vendor})
    command(stock, "-o", "first.whl", "--no-cache")
    command(stock, "-o", "second.whl")
    assert "from the cache" in command(stock, "-o", "third.whl")
    assert len({Path(f"{name}.whl").read_bytes() for name in ("first", "second", "third")}) == 1
    alone = rewrite(saved(SONAME, binaries.vendor), dry_run=True)
    assert sha256(zip_member(Path("first.whl").read_bytes(), SONAME)) == alone.output.sha256


def test_a_bundled_library_is_found_by_its_mangled_name(command, binaries):
    name = "libhelper-0123abcd.so.1.2"
    deep, decoy = (binaries.library(soname=name, source=DEEP_HELPER % size) for size in (3000, 16))
    module = binaries.library("-DHELPER", deep, "-Wl,-rpath,$ORIGIN/../acme.libs")
    members = {"acme/m.so": module, f"acme/{name}": decoy, f"acme.libs/{name}": deep}
    stock = packing.wheel({name: path.read_bytes() for name, path in members.items()})
    command(stock, *REPORT)
    report = read_report()["members"][0]["report"]
    assert report["dependencies"][f"{stock}!/acme.libs/{name}"] == sha256(deep.read_bytes())
    assert next(each["size"] for each in report["allowances"] if each["name"] == "helper") > 2800


@pytest.mark.parametrize("given", ["package", "library"])
def test_a_dependency_comes_from_the_root_and_not_from_this_machine(command, binaries, monkeypatch, given):
    deep, decoy = (binaries.library(soname="libhelper.so", source=DEEP_HELPER % size) for size in (3000, 16))
    module = binaries.library("-DHELPER", deep).read_bytes()
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", str(packing.unpacked("here", {"libhelper.so": decoy.read_bytes()}).absolute())
    )
    members = {
        "etc/ld.so.conf": b"include /etc/ld.so.conf.d/*.conf\ninclude ld.so.conf\n",
        "etc/ld.so.conf.d/acme.conf": b"/opt/lib # the vendor's\n",
        "opt/lib/libhelper.so": packing.symlink("/opt/real/libhelper.so.2"),
        "opt/real/libhelper.so.2": deep.read_bytes(),
    }
    root = packing.unpacked("root", members).absolute()
    command(packing.wheel({"m.so": module}) if given == "package" else saved("m.so", module), "--root", root, *REPORT)
    report = read_report()["members"][0]["report"] if given == "package" else read_report()
    assert list(report["dependencies"]) == [f"{root}/opt/real/libhelper.so.2"]


def test_a_root_file_system_gives_its_own_c_library(command, binaries):
    libc = binaries.library("-nostdlib", soname="libc.so.6", source=(DEEP_HELPER % 3000).replace("helper", "getpid"))
    module = binaries.library("-DHELPER", "-Dhelper=getpid")
    members = {packing.LOADER: b"", f"{SYSTEM}/libc.so.6": libc.read_bytes(), "opt/m.so": module.read_bytes()}
    command(packing.unpacked("root", members), "-o", "out", *REPORT)
    report = read_report()["members"][0]["report"]
    assert read_report()["kind"] == "root"
    assert report["dependencies"] == {f"root/{SYSTEM}/libc.so.6": sha256(libc.read_bytes())}
    assert next(each["size"] for each in report["allowances"] if each["name"] == "getpid") > 2800


def test_members_for_other_platforms_and_files_that_are_no_code_stay(command, binaries):
    note = r"""__asm__(".section .note.android.ident, \"a\", @note; .p2align 2;"
                       ".long 8, 4, 1; .asciz \"Android\"; .long 21; .text");"""
    tool("objcopy", "--only-keep-debug", binaries.library(), "symbols")
    members = {
        "linux-x64/a.node": binaries.vendor,
        "linux-arm64/a.node": binaries.for_arm(),
        "android-x64/a.node": binaries.library(source=f'#include "app_vendor.c"\n{note}').read_bytes(),
        "freebsd-x64/a.node": binaries.vendor[:7] + b"\x09" + binaries.vendor[8:],
        "win32-x64/a.node": b"MZ" + bytes(64),
        "darwin-x64/a.node": b"\xcf\xfa\xed\xfe" + bytes(64),
        "a.o": binaries.compile('#include "app_vendor.c"', "-c").read_bytes(),
        "symbols": Path("symbols").read_bytes(),
    }
    stock = saved("a.zip", packing.zipped(members))
    assert "5 for other processors or systems" in command(stock, "-o", "out.zip", *REPORT)
    copy = Path("out.zip").read_bytes()
    assert [name for name, content in members.items() if zip_member(copy, name) != content] == ["linux-x64/a.node"]
    assert len(outcomes()) == 6


def test_one_refusal_does_not_end_the_batch(command, binaries, harden):
    members = {
        "a/fips.so": binaries.library("-Dvendor_encrypt=FIPS_text_start").read_bytes(),
        "b/cut.so": binaries.vendor[:3000],
        "c/done.so": harden(binaries.library()).path.read_bytes(),
        "d/checked.so": binaries.vendor,
        "d/.checked.so.hmac": b"00",
        "e/good.so": binaries.vendor,
        "f/broken.jar": b"PK\3\4 and no more",
    }
    printed = command(saved("a.zip", packing.zipped(members)), "-o", "out.zip", *REPORT, code=1)
    assert printed.startswith("Hardened 1 file in a.zip, with 4 gaps (exit 1)")
    assert [*outcomes().values()] == ["refused", "refused", "already hardened", "refused", "hardened"]
    for gap, cause in zip(read_report()["gaps"], ("FIPS", "truncated", ".checked.so.hmac", "damaged"), strict=True):
        assert cause in gap and "/zeroize-" not in gap
    copy = Path("out.zip").read_bytes()
    assert [name for name, content in members.items() if zip_member(copy, name) != content] == ["e/good.so"]


def test_a_package_without_crypto_is_copied_as_it_is(command, binaries):
    signed = {"plain.so": binaries.plain, "acme-1.2.dist-info/RECORD.jws": b"{}"}
    stock = packing.wheel(signed)
    assert command(stock).startswith("Nothing to harden in acme 1.2: no crypto was found in its 1 native file")
    assert Path("hardened", stock.name).read_bytes() == stock.read_bytes()
    assert "nothing hardened (--strict)" in command(stock, "--strict", code=1)
    assert "64-bit Arm" in command(packing.wheel({"a.so": binaries.for_arm()}), code=1)


def test_add_and_drop_take_names_and_paths(command, binaries):
    members = {"a/libplain.so.3": binaries.plain, "a/v.so": binaries.vendor, "b/v.so": binaries.vendor}
    stock = packing.wheel(members)
    command(stock, "--add", "libplain", "--drop", "/b/*", "--returns", "scalar", *REPORT)
    assert outcomes() == {"a/libplain.so.3": "hardened", "a/v.so": "hardened", "b/v.so": "dropped"}
    named, other = (member["report"]["entries"][0]["kept"] for member in read_report()["members"][:2])
    assert other and not named
    record = zip_member(Path("hardened", stock.name).read_bytes(), "acme-1.2.dist-info/RECORD").decode()
    assert packing.record_line("b/v.so", binaries.vendor) in record
    assert "no program or library" in command(stock, "--drop", "absent", code=2)
    assert "in acme 1.2, and dropped 1: " in command(stock, "--drop", "*", "--add", "b/v.so", *REPORT)
    assert outcomes() == {"a/v.so": "dropped", "b/v.so": "hardened"}


def test_a_program_with_crypto_of_its_own(command, binaries):
    source = '#include "app_vendor.c"\n#include <unistd.h>\n' + ENCRYPTS_AND_WAITS
    stock = packing.unpacked("in", {"bin/main": packing.program(binaries.compile(source).read_bytes())})
    command(stock, "-o", "out", "--entry", "vendor_encrypt", "--returns", "scalar")
    assert secrets_left("in/bin/main") > 0
    assert secrets_left("out/bin/main") == 0


def test_a_checksum_that_was_wrong_is_not_made_right(command, binaries):
    members = packing.with_dist_info({"v.so": b"what the vendor shipped"}) | {"v.so": binaries.vendor}
    assert "had a wrong checksum for v.so" in command(saved("a.whl", packing.zipped(members)), "-o", "out/")
    name = "acme-1.2.dist-info/RECORD"
    assert zip_member(Path("out/a.whl").read_bytes(), name) == members[name]


def test_a_signed_jar_needs_the_users_word_and_its_manifest_is_renewed(command, binaries):
    name = "META-INF/native/" + "long-" * 15 + "libvendor.so"

    def manifest(content):
        lines = f"Name: {name}", f"SHA-512-Digest: {base64.b64encode(hashlib.sha512(content).digest()).decode()}"
        return "Manifest-Version: 1.0\r\n\r\n" + "".join(f"{line[:72]}\r\n {line[72:]}\r\n" for line in lines) + "\r\n"

    members = {"META-INF/MANIFEST.MF": manifest(binaries.vendor), "META-INF/A.SF": b"", "META-INF/A.RSA": b""}
    stock = saved("a.jar", packing.zipped(members | {name: binaries.vendor}))
    assert "it is signed (META-INF/A.SF)" in command(stock, code=2)
    assert not Path("hardened").exists()
    assert "no longer signed: removed META-INF/A.SF, META-INF/A.RSA" in command(stock, "--drop-signatures")
    copy = zipfile.ZipFile("hardened/a.jar")
    assert copy.namelist() == ["META-INF/MANIFEST.MF", name] and is_hardened(copy.read(name))
    assert copy.read("META-INF/MANIFEST.MF").decode() == manifest(copy.read(name))


@pytest.mark.slow
def test_a_jar_from_jarsigner_can_be_signed_again(command, binaries):
    name = "META-INF/native/" + "long-" * 15 + "libvendor.so"
    manifest = b"Manifest-Version: 1.0\r\nImplementation-Title: acme\r\nImplementation-Version: 4.5\r\n\r\n"
    stock = saved("a.jar", packing.zipped({"META-INF/MANIFEST.MF": manifest, name: binaries.vendor}))
    store = "-keystore", "keys", "-storepass", "password", "-J-XX:TieredStopAtLevel=1"
    tool("keytool", "-genkeypair", "-alias", "a", "-keyalg", "EC", "-dname", "CN=a", *store)
    tool("jarsigner", *store, "-digestalg", "SHA-512", stock, "a")
    assert "no longer signed: removed META-INF/A.SF, META-INF/A.EC" in command(stock, "--drop-signatures", *REPORT)
    assert [read_report()[key] for key in ("kind", "package_name", "package_version")] == ["jar", "acme", "4.5"]
    copy = Path("hardened/a.jar").read_bytes()
    assert zipfile.ZipFile("hardened/a.jar").namelist() == ["META-INF/MANIFEST.MF", name]
    renewed = zip_member(copy, "META-INF/MANIFEST.MF")
    assert base64.b64encode(hashlib.sha512(zip_member(copy, name)).digest()) in renewed.replace(b"\r\n ", b"")
    assert max(map(len, renewed.splitlines())) <= 72
    tool("jarsigner", *store, "hardened/a.jar", "a")
    assert "jar verified" in tool("jarsigner", "-verify", *store, "hardened/a.jar")


def test_a_jar_inside_an_executable_jar(command, binaries):
    digest = hashlib.sha1(binaries.vendor).hexdigest().encode()
    inner = {
        "linux/v.so": binaries.vendor,
        "META-INF/linux/v.so.sha1": digest + b"\n",
        "META-INF/maven/org.acme/inner/pom.properties": b"#x\nartifactId=inner\nversion=7\n",
    }
    members = {
        "BOOT-INF/lib/inner.jar": packing.zipped(inner),
        "BOOT-INF/lib/pure.jar": packing.zipped({"A.class": b"\xca\xfe\xba\xbe"}),
        "BOOT-INF/lib/signed.jar": packing.zipped({"v.so": binaries.vendor, "META-INF/A.SF": b""}),
    }
    script = b'#!/bin/sh\nexec java -jar "$0"\n'
    stock = saved("app.jar", script + packing.zipped(members))
    stock.chmod(0o750)
    assert "its archive is signed" in command(stock, "-o", "out.jar", *REPORT, code=1)
    copy = Path("out.jar").read_bytes()
    assert copy.startswith(script) and Path("out.jar").stat().st_mode & 0o777 == 0o750
    assert zip_headers("out.jar") == zip_headers(stock)
    tool("unzip", "-tq", "out.jar")
    assert [name for name, content in members.items() if zip_member(copy, name) != content] == [
        "BOOT-INF/lib/inner.jar"
    ]
    renewed = zip_member(copy, "BOOT-INF/lib/inner.jar")
    hardened = zip_member(renewed, "linux/v.so")
    assert is_hardened(hardened)
    assert zip_member(renewed, "META-INF/linux/v.so.sha1").decode() == hashlib.sha1(hardened).hexdigest() + "\n"
    member = read_report()["members"][0]
    assert [member[key] for key in ("path", "package_name", "package_version")] == [
        "BOOT-INF/lib/inner.jar!/linux/v.so",
        "inner",
        "7",
    ]


def test_a_zip_from_info_zip_keeps_its_names_and_links(command, binaries):
    packing.unpacked("in", {"bibliothèque/v.so.1": binaries.vendor, "v.so": packing.symlink("bibliothèque/v.so.1")})
    tool("zip", "-qry", "--force-zip64", "../a.zip", ".", cwd="in")
    command("a.zip", "-o", "out.zip")
    for name in ("a", "out"):
        tool("unzip", "-q", f"{name}.zip", "-d", name, env=os.environ | {"LC_ALL": "C.UTF-8"})
    assert differences(snapshot("a"), snapshot("out")) == {"bibliothèque/v.so.1": ["sha256"]}


@pytest.mark.parametrize("installer", ["tar", pytest.param("npm", marks=pytest.mark.slow)])
def test_an_npm_tarball_installs(command, binaries, installer):
    members = {"package/package.json": PACKAGE_JSON, "package/prebuilds/linux-x64/a.node": binaries.vendor}
    printed = command(saved("acme-3.0.0.tgz", gzip.compress(packing.tar(members, tarfile.USTAR_FORMAT))), *REPORT)
    assert [read_report()[key] for key in ("kind", "package_name", "package_version")] == ["npm", "acme", "3.0.0"]
    advice = re.search("install it with: (.*)", printed)[1].split()
    if installer == "npm":
        tool(*advice, "--offline", "--no-audit", "--no-update-notifier", "--prefix", ".", "--cache", "npm-cache")
    else:
        tool("tar", "-xzf", advice[-1], "--one-top-level=node_modules/acme", "--strip-components=1")
    assert_protected(binaries, binaries.vendor, "node_modules/acme/prebuilds/linux-x64/a.node")


@pytest.mark.parametrize("packer", [None, gzip, bz2, lzma], ids=["plain", "gzip", "bzip2", "xz"])
@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT], ids=["pax", "gnu"])
def test_a_tar_keeps_every_header(command, binaries, packer, form):
    owner = {"uid": 70, "gid": 71, "uname": "acme", "gname": "keys", "mode": 0o4750}
    attributes = {"SCHILY.xattr.security.capability": "\x01\udcff"} if form == tarfile.PAX_FORMAT else {}
    name = "./opt/" + "é\udcff" * 60 + ".so"
    members = {
        "./": packing.folder(mode=0o700),
        name: Item(binaries.vendor, owner | {"pax_headers": attributes}),
        "./opt/again": packing.hard_link(name),
        "./opt/outside": packing.symlink("/etc/passwd"),
        "./dev/null": Item(header={"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3}),
        "./last": b"text",
    }
    stock = packing.tar(members, form)
    command(saved("a.tar", packer.compress(stock) if packer else stock), "-o", "out.tar", *REPORT)
    copy = Path("out.tar").read_bytes()
    copy = packer.decompress(copy) if packer else copy
    assert packing.tar_headers(copy) == packing.tar_headers(stock)
    assert is_hardened(packing.tar_member(copy, name)) and packing.tar_member(copy, "./last") == b"text"
    (member,) = read_report()["members"]
    assert (member["path"], len(member["links"])) == ("opt/again", 1)


@pytest.mark.parametrize("compression", ["xz", "zstd", "gzip", "none"])
def test_a_deb_installs_and_dpkg_verifies_it(command, binaries, compression):
    library = f"usr/lib/{SONAME}.0"
    members = {
        library: binaries.vendor,
        f"usr/lib/{SONAME}": packing.symlink(f"{SONAME}.0"),
        "usr/lib/twin": packing.hard_link(library),
        "usr/share/doc/acme/README": b"text",
    }
    stock = packing.deb(members, compression)
    assert command(stock, "-o", "out.deb").startswith("Hardened 1 file in acme 1:2.0-3")
    command(stock, "-o", "again.deb")
    assert Path("out.deb").read_bytes() == Path("again.deb").read_bytes()
    assert tool("ar", "t", "out.deb") == tool("ar", "t", stock)
    before, after = (subprocess.check_output(["dpkg-deb", "--fsys-tarfile", each]) for each in (stock, "out.deb"))
    assert packing.tar_headers(before) == packing.tar_headers(after)
    growth = (len(packing.tar_member(after, f"./{library}")) - len(binaries.vendor)) / 1024
    assert abs(int(tool("dpkg-deb", "--field", "out.deb", "Installed-Size")) - 100 - growth) < 1
    root = packing.unpacked("root", {"var/lib/dpkg/status": b""}).absolute()
    dpkg = "dpkg", f"--root={root}", "--force-not-root", "--force-bad-path", "--force-unsafe-io", f"--log={root}/log"
    tool(*dpkg, "--install", "out.deb")
    assert tool(*dpkg, "--verify", "acme") == ""
    assert_protected(binaries, binaries.vendor, root / "usr/lib" / SONAME)
    (root / library).write_bytes(binaries.vendor)
    assert library in subprocess.run([*dpkg, "--verify", "acme"], capture_output=True, text=True).stdout


def test_a_signed_deb_needs_the_users_word(command, binaries):
    stock = packing.deb({"usr/lib/v.so": binaries.vendor})
    tool("ar", "q", stock, saved("_gpgorigin", b"odd"))
    assert "it is signed (_gpgorigin)" in command(stock, code=2)
    command(stock, "--drop-signatures", "-o", "out.deb")
    assert tool("ar", "t", "out.deb").split() == ["debian-binary", "control.tar.xz", "data.tar.xz"]
    tool("dpkg-deb", "--contents", "out.deb")


def test_a_folder_keeps_all_but_the_content_and_names_each_installer(command, binaries):
    python = packing.with_dist_info({"acme/v.so": binaries.vendor})
    apk_sum = base64.b64encode(hashlib.sha1(binaries.vendor).digest())
    members = {
        "lib": packing.symlink("usr/lib"),
        "usr/lib/v.so": Item(binaries.vendor, {"mode": 0o2555, "uid": 70, "gid": 71}),
        "usr/lib/twin.so": packing.hard_link("usr/lib/v.so"),
        "usr/lib/outside": packing.symlink(str(saved("outside.so", binaries.vendor).absolute())),
        "usr/lib/pipe": Item(header={"type": tarfile.FIFOTYPE}),
        "usr/lib/apk/db/installed": b"P:alp\nV:5-r0\nF:opt\nR:v.so\nZ:Q1" + apk_sum + b"\n\n",
        "opt/v.so": binaries.vendor,
        "var/lib/dpkg/info/libv:amd64.md5sums": packing.md5sums({"lib/v.so": binaries.vendor}),
        "var/lib/dpkg/status": b"Package: libv\nArchitecture: i386\nVersion: 1\n\n"
        b"Package: libv\nArchitecture: amd64\nVersion: 2\n",
        "app/node_modules/acme/package.json": PACKAGE_JSON,
        "app/node_modules/acme/build/v.node": binaries.vendor,
        **{f"site/{name}": content for name, content in python.items()},
    }
    stock = packing.unpacked("in", members)
    os.setxattr(stock / "opt/v.so", "user.origin", b"acme")
    before = snapshot(stock)
    command(stock, "-o", "out", *REPORT)
    assert snapshot(stock) == before and Path("outside.so").read_bytes() == binaries.vendor
    changed = [name for name in members if re.search(r"\.so$|\.node$|RECORD|md5sums|installed", name)]
    assert differences(before, snapshot("out")) == {name: ["sha256"] for name in changed}
    assert {each["path"]: (each["package_name"], each["package_version"]) for each in read_report()["members"]} == {
        "app/node_modules/acme/build/v.node": ("acme", "3.0.0"),
        "opt/v.so": ("alp", "5-r0"),
        "site/acme/v.so": ("acme", "1.2"),
        "usr/lib/twin.so": ("libv", "2"),
    }
    tool("md5sum", "--check", "var/lib/dpkg/info/libv:amd64.md5sums", cwd="out")
    renewed = base64.b64encode(hashlib.sha1(Path("out/opt/v.so").read_bytes()).digest())
    assert b"Z:Q1" + renewed in Path("out/lib/apk/db/installed").read_bytes()
    line = packing.record_line("acme/v.so", Path("out/site/acme/v.so").read_bytes())
    assert line.encode() in Path("out/site/acme-1.2.dist-info/RECORD").read_bytes()


def test_several_packages_and_many_members_fit_one_screen(command, binaries):
    members = {f"{'x' * 200}/{n}/v.so": binaries.vendor for n in range(30)}
    members |= {f"cut{n}.so": binaries.vendor[:3000] for n in range(30)}
    names = [saved(f"{n}.zip", packing.zipped(members)) for n in range(3)]
    printed = command(*names, "-o", "out", *REPORT, code=1).partition("files to harden in")[0].splitlines()
    assert printed[0].startswith("Hardened 90 files in 3 packages, with 90 gaps")
    assert sum(-(-len(line) // 120) for line in printed) <= 24
    assert sorted(os.listdir("out")) == ["0.zip", "1.zip", "2.zip"]
    assert read_report("report.2.zip.json")["output"]["path"] == "out/2.zip"


def test_the_python_api_and_a_dry_run(command, binaries):
    stock = packing.wheel({"v.so": binaries.vendor})
    dry = rewrite_package(stock, dry_run=True)
    assert isinstance(dry, PackageReport) and not dry.written and not Path("hardened").exists()
    report = rewrite_package(stock, "out/", Options())
    assert report.output.sha256 == dry.output.sha256 == sha256(Path("out", stock.name).read_bytes())
    assert report.member("v.so").report.entry("vendor_encrypt").trampoline
    with pytest.raises(InputError, match="list"):
        rewrite_package(stock, drop="v.so")
    with pytest.raises(InputError, match="not a wheel"):
        rewrite_package(saved(SONAME, binaries.vendor))
