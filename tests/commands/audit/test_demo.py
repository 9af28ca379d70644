"""The demo recovers a key from the stock library's dead stack, and not from the hardened one's."""

import os
import re
import subprocess
import sys

import pytest
from support.building import need
from support.installed import INSTALLED
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.audit import demo


def assert_key_is_recovered_once(shown):
    (key,) = re.findall(r"^the key +([0-9a-f ]{71})$", shown, re.MULTILINE)
    assert re.findall(r"recovered +(.*)", shown) == [key, "nothing"]
    assert "hold 0 of" in shown and "is the same" in shown


def test_on_libsodium_with_no_compiler(tmp_path):
    if not INSTALLED["libsodium"].path.exists():
        pytest.skip("libsodium is not installed")
    environment = {**os.environ, "PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "zeroize_rewrite", "demo"]
    shown = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "libsodium" in shown
    assert_key_is_recovered_once(shown)
    assert [*tmp_path.iterdir()] == []


def test_on_the_sample_where_there_is_no_libsodium(monkeypatch, capsys):
    need("cc")
    monkeypatch.setattr(demo, "search", lambda name: None)
    assert main(["demo"]) == 0
    shown = capsys.readouterr().out
    assert "libchacha20.so" in shown
    assert_key_is_recovered_once(shown)


def test_the_sample_is_chacha20(tmp_path):
    need("cc")
    stream = demo.recover_key(demo.build_sample(tmp_path), bytes(32), tmp_path).ciphertext
    # RFC 8439, A.1, test vectors 1 and 2.
    assert (stream[:8].hex(), stream[64:72].hex()) == ("76b8e0ada0f13d90", "9f07e7be5551387a")


def test_with_neither_it_says_what_to_install(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["demo", "--sample"]) == 2
    assert "C compiler" in capsys.readouterr().err
