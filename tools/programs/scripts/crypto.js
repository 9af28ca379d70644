// Node's crypto and TLS calls. It prints only what does not depend on chance. Its arguments are a key and a certificate.
const assert = require("assert"), crypto = require("crypto"), fs = require("fs"), tls = require("tls");
const { promisify } = require("util");

const [key, cert] = process.argv.slice(2).map((path) => fs.readFileSync(path));
const secret = Buffer.alloc(32, 0x42), text = Buffer.alloc(5000, 1);
const show = (name, bytes) => console.log(name, crypto.createHash("sha1").update(Buffer.from(bytes)).digest("hex"));

function symmetric() {
  for (const name of crypto.getHashes()) {
    if (!name.startsWith("shake")) show(name, crypto.createHmac(name, secret).update(text).digest());
  }
  for (const name of crypto.getCiphers()) {
    const { keyLength, ivLength, mode } = crypto.getCipherInfo(name);
    const options = ["gcm", "ccm", "ocb"].includes(mode) || name.includes("poly1305") ? { authTagLength: 16 } : {};
    const parts = [name, Buffer.from(Array.from(Array(keyLength).keys())), ivLength ? Buffer.alloc(ivLength, 7) : null, options];
    if (name.includes("hmac") || mode === "wrap") continue; // these are for TLS records, and for keys
    const cipher = crypto.createCipheriv(...parts), decipher = crypto.createDecipheriv(...parts);
    const sealed = Buffer.concat([cipher.update(text), cipher.final()]);
    if (options.authTagLength) decipher.setAuthTag(cipher.getAuthTag());
    assert.deepEqual(Buffer.concat([decipher.update(sealed), decipher.final()]), text);
    show(name, sealed);
  }
}

async function derived() {
  show("pbkdf2", await promisify(crypto.pbkdf2)(secret, "salt", 100, 64, "sha512"));
  show("scrypt", crypto.scryptSync(secret, "salt", 64, { N: 64 }));
  show("hkdf", crypto.hkdfSync("sha256", secret, "salt", "info", 64));
  const imported = await crypto.subtle.importKey("raw", secret, "AES-GCM", false, ["encrypt"]);
  show("subtle", await crypto.subtle.encrypt({ name: "AES-GCM", iv: Buffer.alloc(12) }, imported, text));
}

async function asymmetric() {
  show("rsa", crypto.sign("sha256", text, key));
  assert.deepEqual(crypto.privateDecrypt(key, crypto.publicEncrypt(cert, secret)), secret);
  const kinds = [["ed25519"], ["ed448"], ["rsa", { modulusLength: 1024 }], ["dsa", { modulusLength: 1024 }]];
  for (const kind of [...kinds, ...["P-256", "P-384", "P-521", "secp256k1"].map((namedCurve) => ["ec", { namedCurve }])]) {
    const { publicKey, privateKey } = await promisify(crypto.generateKeyPair)(kind[0], kind[1]);
    const stored = privateKey.export({ type: "pkcs8", format: "pem", cipher: "aes-256-cbc", passphrase: "word" });
    const hash = kind[1] ? "sha256" : null;
    console.log(kind[0], crypto.verify(hash, text, publicKey, crypto.sign(hash, text, { key: stored, passphrase: "word" })));
  }
  for (const kind of [["x25519"], ["x448"], ["ec", { namedCurve: "P-256" }], ["dh", { group: "modp14" }]]) {
    const [a, b] = [0, 1].map(() => crypto.generateKeyPairSync(...kind));
    const shared = (own, other) => crypto.diffieHellman({ privateKey: own.privateKey, publicKey: other.publicKey });
    console.log(kind[0], shared(a, b).equals(shared(b, a)));
  }
  assert.throws(() => crypto.createPrivateKey("no key"), (error) => (console.log(error.code), true));
  console.log(new crypto.X509Certificate(cert).checkPrivateKey(crypto.createPrivateKey(key)));
}

async function echo(maxVersion) {
  const server = tls.createServer({ key, cert, maxVersion }, (socket) => socket.pipe(socket));
  await promisify(server.listen.bind(server))(0, "127.0.0.1");
  const socket = tls.connect({ host: "127.0.0.1", port: server.address().port, ca: cert, servername: "localhost" });
  await new Promise((resolve) => socket.on("secureConnect", resolve));
  console.log(socket.getProtocol(), socket.getCipher().name);
  const parts = [];
  for await (const part of socket.end(text)) parts.push(part);
  show(maxVersion, Buffer.concat(parts));
  server.close();
}

(async () => {
  symmetric();
  await derived();
  await asymmetric();
  await echo("TLSv1.2");
  await echo("TLSv1.3");
})();
