//! Uses each kind of key that ring has, and prints only what does not depend on chance.
use ring::signature::KeyPair;
use ring::{aead, agreement, digest, hkdf, hmac, pbkdf2, rand, signature};

#[inline(never)]
fn seal(algorithm: &'static aead::Algorithm, key: &[u8], text: &[u8]) -> Vec<u8> {
    let key = aead::LessSafeKey::new(aead::UnboundKey::new(algorithm, &key[..algorithm.key_len()]).unwrap());
    let nonce = || aead::Nonce::assume_unique_for_key([7; 12]);
    let mut sealed = text.to_vec();
    key.seal_in_place_append_tag(nonce(), aead::Aad::empty(), &mut sealed).unwrap();
    assert_eq!(key.open_in_place(nonce(), aead::Aad::empty(), &mut sealed.clone()).unwrap(), text);
    sealed
}

#[inline(never)]
fn derive(key: &[u8]) -> Vec<u8> {
    let mut out = [0; 64];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA512, 50.try_into().unwrap(), b"salt", key, &mut out[..32]);
    let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"salt").extract(key);
    secret.expand(&[b"info"], hkdf::HKDF_SHA256).unwrap().fill(&mut out[32..]).unwrap();
    [&out[..], hmac::sign(&hmac::Key::new(hmac::HMAC_SHA384, key), b"text").as_ref()].concat()
}

#[inline(never)]
fn sign(key: &[u8], text: &[u8]) -> Vec<u8> {
    let pair = signature::Ed25519KeyPair::from_seed_unchecked(key).unwrap();
    let signed = pair.sign(text);
    signature::UnparsedPublicKey::new(&signature::ED25519, pair.public_key()).verify(text, signed.as_ref()).unwrap();
    signed.as_ref().to_vec()
}

#[inline(never)]
fn sign_with_a_new_key(text: &[u8]) -> bool {
    let (random, algorithm) = (rand::SystemRandom::new(), &signature::ECDSA_P256_SHA256_FIXED_SIGNING);
    let stored = signature::EcdsaKeyPair::generate_pkcs8(algorithm, &random).unwrap();
    let pair = signature::EcdsaKeyPair::from_pkcs8(algorithm, stored.as_ref(), &random).unwrap();
    let public = signature::UnparsedPublicKey::new(&signature::ECDSA_P256_SHA256_FIXED, pair.public_key());
    public.verify(text, pair.sign(&random, text).unwrap().as_ref()).is_ok()
}

#[inline(never)]
fn agree(algorithm: &'static agreement::Algorithm) -> bool {
    let random = rand::SystemRandom::new();
    let [first, second] = [(); 2].map(|_| agreement::EphemeralPrivateKey::generate(algorithm, &random).unwrap());
    let [to_first, to_second] =
        [&first, &second].map(|key| agreement::UnparsedPublicKey::new(algorithm, key.compute_public_key().unwrap()));
    agreement::agree_ephemeral(first, &to_second, <[u8]>::to_vec).unwrap()
        == agreement::agree_ephemeral(second, &to_first, <[u8]>::to_vec).unwrap()
}

fn main() {
    let (key, text) = ([0x42; 32], [1; 1000]);
    let sealed = [&aead::AES_128_GCM, &aead::AES_256_GCM, &aead::CHACHA20_POLY1305].map(|each| seal(each, &key, &text));
    let signed = std::thread::spawn(move || sign(&key, &text)).join().unwrap();
    for result in [sealed.concat(), derive(&key), signed] {
        println!("{:?}", digest::digest(&digest::SHA256, &result));
    }
    let agreed = [&agreement::X25519, &agreement::ECDH_P256, &agreement::ECDH_P384].map(agree);
    println!("{} {agreed:?}", sign_with_a_new_key(&text));
    std::panic::set_hook(Box::new(|_| ()));
    println!("{}", std::panic::catch_unwind(|| sign(&key[..5], &text)).is_err());
}
