//! Answers each line of standard input with ring or AWS-LC. questions.py describes the lines.
#[cfg(feature = "aws-lc-rs")]
use aws_lc_rs as ring;
use ring::{aead, agreement, rand, signature};

fn seal(algorithm: &'static aead::Algorithm, key: &[u8], nonce: &[u8], text: &[u8]) -> Vec<u8> {
    let key = aead::LessSafeKey::new(aead::UnboundKey::new(algorithm, key).unwrap());
    let once = || aead::Nonce::try_assume_unique_for_key(nonce).unwrap();
    let mut sealed = text.to_vec();
    key.seal_in_place_append_tag(once(), aead::Aad::from(nonce), &mut sealed).unwrap();
    assert_eq!(key.open_in_place(once(), aead::Aad::from(nonce), &mut sealed.clone()).unwrap(), text);
    sealed
}

fn rsa(key: &[u8], text: &[u8]) -> Vec<u8> {
    let pair = signature::RsaKeyPair::from_pkcs8(key).unwrap();
    #[cfg(feature = "ring")]
    let mut signed = vec![0; pair.public().modulus_len()];
    #[cfg(feature = "aws-lc-rs")]
    let mut signed = vec![0; pair.public_modulus_len()];
    pair.sign(&signature::RSA_PKCS1_SHA256, &rand::SystemRandom::new(), text, &mut signed).unwrap();
    signed
}

fn ecdsa(
    signing: &'static signature::EcdsaSigningAlgorithm,
    checking: &'static signature::EcdsaVerificationAlgorithm,
    [key, text, known]: [&[u8]; 3],
) -> Vec<u8> {
    let random = rand::SystemRandom::new();
    #[cfg(feature = "ring")]
    let pair = signature::EcdsaKeyPair::from_pkcs8(signing, key, &random).unwrap();
    #[cfg(feature = "aws-lc-rs")]
    let pair = signature::EcdsaKeyPair::from_pkcs8(signing, key).unwrap();
    let public = signature::UnparsedPublicKey::new(checking, signature::KeyPair::public_key(&pair));
    assert!(public.verify(text, known).is_ok() && public.verify(&text[1..], known).is_err());
    pair.sign(&random, text).unwrap().as_ref().to_vec()
}

fn agree(algorithm: &'static agreement::Algorithm, peer: &[u8]) -> Vec<u8> {
    let own = agreement::EphemeralPrivateKey::generate(algorithm, &rand::SystemRandom::new()).unwrap();
    let (public, peer) = (own.compute_public_key().unwrap(), agreement::UnparsedPublicKey::new(algorithm, peer));
    #[cfg(feature = "ring")]
    let secret = agreement::agree_ephemeral(own, &peer, <[u8]>::to_vec);
    #[cfg(feature = "aws-lc-rs")]
    let secret = agreement::agree_ephemeral(own, &peer, (), |secret| Ok(secret.to_vec()));
    [public.as_ref(), &secret.unwrap()].concat()
}

fn main() {
    use signature::{ECDSA_P256_SHA256_ASN1 as P256, ECDSA_P256_SHA256_ASN1_SIGNING as P256_SIGNING};
    use signature::{ECDSA_P384_SHA384_ASN1 as P384, ECDSA_P384_SHA384_ASN1_SIGNING as P384_SIGNING};
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let (name, fields) = line.split_once(' ').unwrap();
        let f: Vec<_> = fields.split(' ').map(|field| hex::decode(field).unwrap()).collect();
        let answer = match name {
            "AES-128-GCM" => seal(&aead::AES_128_GCM, &f[0], &f[1], &f[2]),
            "AES-256-GCM" => seal(&aead::AES_256_GCM, &f[0], &f[1], &f[2]),
            "ChaCha20-Poly1305" => seal(&aead::CHACHA20_POLY1305, &f[0], &f[1], &f[2]),
            "RSA" => rsa(&f[0], &f[1]),
            "ECDSA-SHA256" => ecdsa(&P256_SIGNING, &P256, [&f[0], &f[1], &f[2]]),
            "ECDSA-SHA384" => ecdsa(&P384_SIGNING, &P384, [&f[0], &f[1], &f[2]]),
            "P-256" => agree(&agreement::ECDH_P256, &f[0]),
            "P-384" => agree(&agreement::ECDH_P384, &f[0]),
            "X25519" => agree(&agreement::X25519, &f[0]),
            _ => panic!("no such question: {name}"),
        };
        println!("{}", hex::encode(answer));
    }
}
