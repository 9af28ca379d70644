"""RPM packages. rpm itself makes the stock ones and judges the copies."""

import hashlib
import os
import random
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import rpm_rs
from support import packing
from support.building import ROOT
from support.packing import binaries, command, is_hardened, outcomes, read_report, saved
from support.process_memory import secrets_left
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.packages.formats.rpm_header import RpmHeaders, SignatureTag, Tag

__all__ = ["binaries", "command"]
REPORT = "--report", "report.json"
LIBRARY = "usr/lib64/libvendor.so.1"
SPEC = rb"""
Name: acme
Epoch: 1
Version: 2.0
Release: 3.el9
Summary: caf\xe9 %%(touch ran) %%{lua:io.open("ran", "w")}
License: MIT
Provides: virtual = 1
Conflicts: rival
Recommends: friend
%description
$(touch ran) `touch ran`
%install
cp -a %{_topdir}/content/. %{buildroot}
%post -p <lua>
print("installed")
%triggerin -- other
touch ran
%filetriggerin -- /opt
touch ran
%files
%attr(0750, root, root) /usr/lib64/libvendor.so.1
%attr(0750, root, root) /usr/lib64/twin.so
/usr/lib64/libvendor.so
%caps(cap_net_raw=p) %attr(0755, root, daemon) /usr/lib64/plain.so
%config(noreplace) /etc/acme.conf
%ghost /etc/acme.state
%dir /usr/share/acme
%doc /usr/share/acme/*
%changelog
* Sun Feb 02 2020 A <a@example.org> - 2.0-3
- first
""".replace(rb"\xe9", b"\xe9")
RENEWED = {Tag.FILE_SIZES, Tag.FILE_DIGESTS, Tag.SIZE, Tag.PAYLOAD_SHA256, Tag.PLAIN_PAYLOAD_SHA256}


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rpm(*words):
    return os.fsdecode(run("rpm", "--dbpath", Path("db").absolute(), *words))


def build(library, plain, *, mode="-bb", **macros):
    top = Path("top").absolute()
    shutil.rmtree(top, ignore_errors=True)
    members = {
        LIBRARY: packing.program(library),
        "usr/lib64/twin.so": packing.hard_link(LIBRARY),
        "usr/lib64/libvendor.so": packing.symlink("libvendor.so.1"),
        "usr/lib64/plain.so": packing.program(plain),
        "etc/acme.conf": b"a=1\n",
        "etc/acme.state": b"ghost",
        "usr/share/acme/empty": b"",
        os.fsdecode(b"usr/share/acme/caf\xe9"): b"1",
        os.fsdecode(b"usr/share/acme/caf\xe8"): b"22",
    }
    packing.unpacked(top / "content", members)
    macros = {"_topdir": top, "__os_install_post": "%nil", "_invalid_encoding_terminates_build": 0} | macros
    defines = [word for name, value in macros.items() for word in ("--define", f"{name} {value}")]
    run("rpmbuild", "--quiet", "--nodeps", mode, *defines, saved("a.spec", SPEC))
    return saved("acme.rpm", next(top.glob("*RPMS/**/*.rpm")).read_bytes())


@pytest.fixture
def stock(command, binaries):
    return build(binaries.vendor, binaries.plain, _build_id_links="compat")


def extracted(package):
    folder = Path(f"{package}.files")
    folder.mkdir()
    run("tar", "-xzC", folder, input=run("rpm2archive", "-", input=Path(package).read_bytes()))
    return folder


def changed_tags(before, after):
    old, new = (rpm_rs.PackageMetadata.open(str(path)).header.get_all_entries() for path in (before, after))
    assert list(old) == list(new)
    return {tag for tag in old if old[tag] != new[tag]}


def test_a_copy_differs_only_in_the_library_and_its_digests(command, binaries, stock):
    printed = command(stock, "-o", "out.rpm", *REPORT)
    assert printed.startswith("Hardened 1 file in acme 1:2.0-3.el9: every entry point is covered")
    assert "digests OK" in rpm("-K", "out.rpm")
    assert changed_tags(stock, "out.rpm") == RENEWED
    before, after = extracted(stock), extracted("out.rpm")
    found = packing.differences(*(packing.snapshot(each / "usr/lib64") for each in (before, after)))
    assert found == {"libvendor.so.1": ["sha256"], "twin.so": ["sha256"]}
    assert secrets_left(binaries.opener, (before / LIBRARY).absolute()) > 0
    assert secrets_left(binaries.opener, (after / LIBRARY).absolute()) == 0
    growth = (after / LIBRARY).stat().st_size - len(binaries.vendor)
    assert int(rpm("-qp", "--qf", "%{SIZE}", "out.rpm")) == int(rpm("-qp", "--qf", "%{SIZE}", stock)) + growth
    assert int(rpm("-qp", "--qf", "%{ARCHIVESIZE}", "out.rpm")) == len(run("rpm2cpio", "out.rpm"))
    assert not list(Path().rglob("ran"))
    jsonschema.validate(read_report(), read_report(ROOT / "docs/schema/package.json"))
    assert (read_report()["kind"], outcomes()) == ("rpm", {LIBRARY: "hardened"})
    command(stock, "-o", "again.rpm", "--no-cache")
    assert Path("again.rpm").read_bytes() == Path("out.rpm").read_bytes()
    assert "already hardened" in command("out.rpm", "-o", "same.rpm")
    command("verify", before / LIBRARY, after / LIBRARY, "--report", "verify.json")
    command("evidence", "report.json", "verify.json", "-o", "pack.html", code=1)  # it has no search
    assert "acme 1:2.0-3.el9 (rpm)" in Path("pack.html").read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="rpm --root needs root")
@pytest.mark.parametrize("is_installed", [False, True])
def test_the_printed_command_installs_it_and_rpm_verifies_it(command, stock, is_installed):
    root = Path("root").absolute()
    for name in ("passwd", "group"):
        (root / "etc").mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/etc/{name}", root / "etc")
    there = "--root", root, "--dbpath", "/var/lib/rpm", "--nodeps"
    if is_installed:
        run("rpm", *there, "--install", stock)
        (root / "etc/acme.conf").write_text("a=2\n")
    words = command(stock, "-o", "out.rpm").partition("install it with: ")[2].splitlines()[0].split()
    assert b"installed" in run(*words, *there)
    assert is_hardened((root / LIBRARY).read_bytes()) and (root / LIBRARY).samefile(root / "usr/lib64/twin.so")
    assert (root / "etc/acme.conf").read_text() == ("a=2\n" if is_installed else "a=1\n")
    assert run("rpm", *there[:-1], "-qa").split() == [b"acme-2.0-3.el9.x86_64"]
    run("rpm", *there, "--verify", "--noconfig", "acme")
    if is_installed:
        run("rpm", *there, "--reinstall", stock)
        printed = command(root, "--in-place")
        assert "var/lib/rpm/rpmdb.sqlite keeps" in printed and f"`rpm --verify` will list {LIBRARY}" in printed


@pytest.mark.parametrize("payload", ["w9.gzdio", "w2.xzdio", "w6.lzdio", "w9.bzdio", "w19.zstdio", "w.ufdio"])
def test_the_compression_stays(command, binaries, payload):
    stock = build(binaries.vendor, binaries.plain, _binary_payload=payload, _binary_filedigest_algorithm=1)
    command(stock, "-o", "out.rpm")
    assert "digests OK" in rpm("-K", "out.rpm")
    assert len({Path(each).read_bytes()[RpmHeaders(Path(each)).payload_at :][:4] for each in (stock, "out.rpm")}) == 1
    hardened = (extracted("out.rpm") / LIBRARY).read_bytes()
    assert is_hardened(hardened) and rpm("-qp", "--dump", "out.rpm").count(hashlib.md5(hardened).hexdigest()) == 2


def built_by_rpm_rs(members, form, architecture="x86_64"):
    builder = rpm_rs.PackageBuilder("acme", "1", "MIT", architecture)
    builder.using_config(rpm_rs.BuildConfig(format=form))
    for name, content in members.items():
        shared = packing.sha256(content) if [*members.values()].count(content) > 1 else None
        builder.with_file_contents(content, rpm_rs.FileOptions.new(name, hardlink=shared))
    builder.with_symlink(rpm_rs.FileOptions.symlink("/link", "a.so"))
    return saved("acme.rpm", builder.build().to_bytes())


@pytest.mark.parametrize("form", [rpm_rs.RpmFormat.V4, rpm_rs.RpmFormat.V6], ids=["v4", "v6"])
def test_the_packages_of_another_builder_and_format_6(command, binaries, form):
    members = {"/a.so": binaries.vendor, "/b.so": binaries.vendor, "/c": b"odd", "/d": b"odd"}
    command(built_by_rpm_rs(members, form), "-o", "out.rpm")
    rpm_rs.Package.open("out.rpm").verify_digests()
    assert "digests OK" in rpm("-K", "out.rpm")
    files = extracted("out.rpm")
    assert is_hardened((files / "link").read_bytes()) and (files / "a.so").samefile(files / "b.so")
    assert (files / "d").read_bytes() == b"odd"


def test_a_signed_package_needs_the_users_word_and_can_be_signed_again(command, stock, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GNUPGHOME", str(tmp_path_factory.mktemp("g")))
    sign = "rpmsign", "--define", "_gpg_name a@example.org", "--define", "__gpg /usr/bin/gpg", "--addsign", "--rpmv3"
    try:
        run("gpg", "--batch", "--passphrase", "", "--quick-generate-key", "a@example.org", "ed25519", "sign")
        rpm("--import", saved("key", run("gpg", "--armor", "--export")))
        run(*sign, stock)
        assert "--drop-signatures" in command(stock, code=2)
        printed = command(stock, "-o", "out.rpm", "--drop-signatures")
        assert "no longer signed: removed the OpenPGP signature" in printed
        assert rpm("-K", "out.rpm") == "out.rpm: digests OK\n"
        run(*sign, "out.rpm")
        assert rpm("-K", "out.rpm") == "out.rpm: digests signatures OK\n"
    finally:
        run("gpgconf", "--kill", "gpg-agent")


def test_only_the_changed_files_lose_their_ima_signatures(command, stock):
    headers, content = RpmHeaders(stock), stock.read_bytes()
    names = rpm("-qpl", stock).splitlines()
    # rpmsign needs a kernel key for this, so the reserved space, which is the last value, becomes the list.
    count = int.from_bytes(content[104:108])
    entry, signatures = 96 + 16 * count, b"030204aa\0" * len(names)
    offset, reserved = (int.from_bytes(content[at : at + 4]) for at in (entry + 8, entry + 12))
    edited = bytearray(content)
    edited[entry : entry + 16] = b"".join(n.to_bytes(4) for n in (SignatureTag.IMA, 8, offset, len(names)))
    edited[entry + 16 + offset : entry + 16 + offset + reserved] = signatures.ljust(reserved, b"\0")
    signature = RpmHeaders(saved("draft.rpm", edited)).with_signature({})
    signed = saved("signed.rpm", signature + headers.main.raw + content[headers.payload_at :])
    query = "-qp", "--qf", "[%{FILESIGNATURES}\n]"
    assert rpm(*query, signed).splitlines() == ["030204aa"] * len(names)
    assert "IMA signature" in command(signed, code=2)
    assert f"removed the IMA signature of {LIBRARY}" in command(signed, "-o", "out.rpm", "--drop-signatures")
    unsigned = [name for name, each in zip(names, rpm(*query, "out.rpm").splitlines(), strict=True) if not each]
    assert unsigned == [f"/{LIBRARY}", "/usr/lib64/twin.so"]
    assert "digests OK" in rpm("-K", "out.rpm")


def test_in_place_with_status_and_restore(command, stock):
    before = stock.read_bytes()
    command(stock, "--in-place")
    assert is_hardened((extracted(stock) / LIBRARY).read_bytes())
    assert "is current" in command("status", stock)
    command("restore", stock)
    assert stock.read_bytes() == before


def test_packages_that_cannot_be_hardened(command, binaries):
    assert "source RPM" in command(build(binaries.vendor, binaries.plain, mode="-bs"), code=2)
    for_arm = built_by_rpm_rs({"/a.so": binaries.for_arm()}, rpm_rs.RpmFormat.V4, "aarch64")
    assert "built for 64-bit Arm" in command(for_arm, code=1)
    large = built_by_rpm_rs({"/a": bytes(2 << 20)}, rpm_rs.RpmFormat.V4)
    assert "limit of 0.001 GiB" in command(large, "--max-gib", "0.001", code=2)


def test_damage_is_refused_or_harmless(command, stock):
    content, chance = stock.read_bytes(), random.Random(0)
    for size in (4, 96, 100, 700, 5000, len(content) // 2, len(content) - 5):
        assert "truncated or damaged" in command(saved("cut.rpm", content[:size]), code=2)
    headers = RpmHeaders(stock)
    for at in [*chance.sample(range(4, 250), 40), *chance.sample(range(250, len(content)), 40)]:
        damaged = saved("bad.rpm", content[:at] + bytes([content[at] ^ chance.randrange(1, 256)]) + content[at + 1 :])
        is_covered = at >= headers.payload_at - len(headers.main.raw)
        assert main([str(damaged), "--dry-run"]) in ((2,) if is_covered else (0, 2))
