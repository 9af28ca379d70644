"""Packages as their makers publish them: each installs with its own tool, loads the hardened file and works."""

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import packing
from support.building import need, tool
from support.packing import command, read_report
from zeroize_rewrite import rewrite_package

__all__ = ["command"]
pytestmark = pytest.mark.slow
REPORT = "--report", "report.json"
NODE_CLIENT = """
const sodium = require("sodium-native"), fs = require("fs");
const filled = (size, byte) => Buffer.alloc(size, byte), results = [];
const [publicKey, secretKey, signature] = [filled(32), filled(64), filled(64)];
sodium.crypto_sign_seed_keypair(publicKey, secretKey, filled(32, 1));
for (const size of [0, 1, 63, 64, 1000, 70000]) {
  const [message, box, opened, hash] = [filled(size, 7), filled(size + 16), filled(size), filled(32)];
  sodium.crypto_secretbox_easy(box, message, filled(24, 2), filled(32, 3));
  results.push(sodium.crypto_secretbox_open_easy(opened, box, filled(24, 2), filled(32, 3)), opened.equals(message));
  results.push(sodium.crypto_secretbox_open_easy(opened, box, filled(24, 2), filled(32, 4)));
  sodium.crypto_generichash(hash, box);
  sodium.crypto_sign_detached(signature, message, secretKey);
  results.push(hash.toString("hex"), signature.toString("hex"));
  results.push(sodium.crypto_sign_verify_detached(signature, message, publicKey));
}
try { sodium.crypto_secretbox_easy(filled(1), filled(9), filled(1), filled(1)); }
catch (error) { results.push("threw"); }
const derived = filled(32);
sodium.crypto_pwhash_async(derived, filled(8, 5), filled(16, 6), 2, 1 << 20, sodium.crypto_pwhash_ALG_DEFAULT, () => {
  const loaded = fs.readFileSync("/proc/self/maps", "utf8").match(/\\/.*sodium-native\\.node/)[0];
  console.log(JSON.stringify({ loaded, results: [...results, derived.toString("hex")] }));
});
"""
JAVA_CLIENT = """
import java.io.*; import java.net.*; import java.nio.file.*; import java.security.*; import java.util.*;
import javax.crypto.*; import javax.crypto.spec.*; import javax.net.ssl.*;

public class Client {
  static void show(byte[] bytes) { System.out.println(Base64.getEncoder().encodeToString(bytes)); }

  public static void main(String[] words) throws Exception {
    Provider provider = org.conscrypt.Conscrypt.newProvider();
    String maps = Files.readString(Path.of("/proc/self/maps"));
    System.out.println(maps.lines().filter(line -> line.matches(".* r-x.*conscrypt_openjdk_jni.*")).count());
    byte[] key = new byte[32], message = new byte[5000];
    for (String name : List.of("AES/GCM/NoPadding", "ChaCha20/Poly1305/NoPadding")) {
      Cipher cipher = Cipher.getInstance(name, provider);
      SecretKeySpec secret = new SecretKeySpec(key, name.split("/")[0]);
      cipher.init(Cipher.ENCRYPT_MODE, secret, new IvParameterSpec(new byte[12]));
      byte[] box = cipher.doFinal(message);
      show(MessageDigest.getInstance("SHA-512", provider).digest(box));
      box[0] ^= 1;
      cipher.init(Cipher.DECRYPT_MODE, secret, new IvParameterSpec(new byte[12]));
      try { cipher.doFinal(box); } catch (BadPaddingException error) { System.out.println("rejected"); }
    }
    for (String[] pair : new String[][] {{"RSA", "SHA256withRSA"}, {"EC", "SHA256withECDSA"}}) {
      KeyPair keys = KeyPairGenerator.getInstance(pair[0], provider).generateKeyPair();
      Signature ours = Signature.getInstance(pair[1], provider), theirs = Signature.getInstance(pair[1]);
      ours.initSign(keys.getPrivate()); ours.update(message);
      theirs.initVerify(keys.getPublic()); theirs.update(message);
      System.out.println(theirs.verify(ours.sign()));
    }
    KeyStore store = KeyStore.getInstance(new File("keys"), "password".toCharArray());
    KeyManagerFactory own = KeyManagerFactory.getInstance("SunX509"); own.init(store, "password".toCharArray());
    TrustManagerFactory trusted = TrustManagerFactory.getInstance("PKIX"); trusted.init(store);
    SSLContext context = SSLContext.getInstance("TLSv1.3", provider);
    context.init(own.getKeyManagers(), trusted.getTrustManagers(), null);
    InetAddress here = InetAddress.getLoopbackAddress();
    ServerSocket server = context.getServerSocketFactory().createServerSocket(0, 1, here);
    new Thread(() -> {
      try (Socket peer = server.accept()) { peer.getOutputStream().write(peer.getInputStream().read() + 1); }
      catch (IOException error) { throw new UncheckedIOException(error); }
    }).start();
    SSLSocket client = (SSLSocket) context.getSocketFactory().createSocket(here, server.getLocalPort());
    client.getOutputStream().write(41);
    System.out.println(client.getInputStream().read() + " " + client.getSession().getProtocol());
  }
}
"""


def only(pattern):
    (path,) = Path().glob(pattern)
    return path


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def hardened_digests():
    return {each["report"]["output"]["sha256"] for each in read_report()["members"] if each["report"]}


def suite_results(python, source):
    words = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--junit-xml=../results.xml", "tests"
    subprocess.run([python, *words], cwd=source, capture_output=True)
    cases = ElementTree.parse("results.xml").iter("testcase")
    Path("results.xml").unlink()
    return {(case.get("classname"), case.get("name")): [child.tag for child in case] for case in cases}


@pytest.mark.parametrize(
    ("name", "version", "helpers", "at_least"),
    [
        ("pynacl", "1.6.2", ["hypothesis"], 4000),
        ("cryptography", "50.0.2", ["cryptography_vectors==50.0.2", "certifi", "pretend", "pytest-benchmark"], 3000),
    ],
    ids=["pynacl", "cryptography"],
)
def test_a_wheel_passes_its_own_tests(command, record_property, name, version, helpers, at_least):
    tool(sys.executable, "-m", "venv", "venv")
    python = Path("venv/bin/python").absolute()
    pip = python, "-m", "pip", "-q"
    tool(*pip, "download", "--no-deps", f"{name}=={version}")
    tool(*pip, "download", "--no-deps", "--no-binary", name, f"{name}=={version}")
    tool("tar", "xf", only("*.tar.gz"), "--one-top-level=source", "--strip-components=1")
    stock = only("*.whl")
    tool(*pip, "install", "pytest", *helpers, stock)
    expected = suite_results(python, "source")
    (member,) = rewrite_package(stock).members
    tool(*pip, "install", "--force-reinstall", "--no-deps", Path("hardened", stock))
    assert digest(only(f"venv/lib/*/site-packages/{member.path}")) == member.report.output.sha256
    assert suite_results(python, "source") == expected
    passed = sum(not verdicts for verdicts in expected.values())
    entries = member.report.entries
    uncovered, keeping = sum(each.grade == "uncovered" for each in entries), sum(bool(each.kept) for each in entries)
    record_property(
        "figures", f"{passed} passed; {len(entries)} entry points, {uncovered} uncovered, {keeping} keeping"
    )
    assert passed >= at_least and not any({"failure", "error"} & set(each) for each in expected.values())


def test_sodium_native_gives_the_stock_results(command):
    tool("npm", "pack", "sodium-native@5.2.0")
    stock, seen = only("*.tgz"), []
    command(stock, "--drop", "*.bare", "--drop", "*-musl/*", *REPORT)
    for folder, package in (("with-stock", stock), ("with-copy", "hardened" / stock)):
        tool("npm", "install", "--no-audit", "--prefix", folder, package.absolute())
        seen.append(json.loads(tool("node", "-e", NODE_CLIENT, cwd=folder)))
    assert seen[0]["results"] == seen[1]["results"] and seen[0]["results"][:3] == [True, True, False]
    assert {digest(seen[1]["loaded"])} == hardened_digests()


def test_conscrypt_gives_the_stock_results(command):
    tool("mvn", "-q", "dependency:copy", "-Dartifact=org.conscrypt:conscrypt-openjdk-uber:2.5.2", "-DoutputDirectory=.")
    stock = only("*.jar")
    assert "it is signed" in command(stock, code=2)
    command(stock, "--drop-signatures")
    Path("Client.java").write_text(JAVA_CLIENT)
    tool("keytool", "-genkeypair", "-keyalg", "RSA", "-dname", "CN=a", "-keystore", "keys", "-storepass", "password")
    java = "java", "--add-opens=java.base/java.net=ALL-UNNAMED"
    before, after = (tool(*java, "-cp", jar, "Client.java").splitlines() for jar in (stock, "hardened" / stock))
    assert before[1:] == after[1:] and after[-4:] == ["rejected", "true", "true", "42 TLSv1.3"]
    assert (before[0], after[0]) == ("1", "2")  # the added code is a segment of its own


def test_libsodiums_deb_installs_and_minisign_uses_it(command):
    need("minisign")
    tool("apt-get", "download", "libsodium23")
    stock = only("*.deb")
    command(stock, *REPORT)
    root = packing.unpacked("root", {"var/lib/dpkg/status": b""}).absolute()
    dpkg = "dpkg", f"--root={root}", "--force-not-root", "--force-depends", f"--log={root}/log"
    tool(*dpkg, "--install", "hardened" / stock)
    assert tool(*dpkg, "--verify", "libsodium23") == ""
    environment = os.environ | {"LD_LIBRARY_PATH": str(root / packing.SYSTEM)}
    loaded = re.search(r"libsodium\S* => (\S+)", tool("ldd", "/usr/bin/minisign", env=environment))[1]
    assert {digest(loaded)} == hardened_digests()
    tool("minisign", "-G", "-W", "-p", "public", "-s", "secret", env=environment)
    tool("minisign", "-S", "-s", "secret", "-m", stock, env=environment)
    assert "verified" in tool("minisign", "-V", "-p", "public", "-m", stock)
