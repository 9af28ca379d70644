//! ML-KEM-768 behind a C interface. Randomness is an argument, so results can be compared.

use libcrux_ml_kem::mlkem768;

type PublicKey = [u8; 1184];
type SecretKey = [u8; 2400];
type Ciphertext = [u8; 1088];
type SharedSecret = [u8; 32];

#[no_mangle]
pub extern "C" fn mlkem768_keypair(public: &mut PublicKey, secret: &mut SecretKey, seed: &[u8; 64]) {
    let pair = mlkem768::generate_key_pair(*seed);
    *public = *pair.pk();
    *secret = *pair.sk();
}

#[no_mangle]
pub extern "C" fn mlkem768_encapsulate(
    ciphertext: &mut Ciphertext,
    shared: &mut SharedSecret,
    public: &PublicKey,
    randomness: &[u8; 32],
) {
    let (sealed, secret) = mlkem768::encapsulate(&public.into(), *randomness);
    *ciphertext = *sealed.as_slice();
    *shared = secret;
}

#[no_mangle]
pub extern "C" fn mlkem768_decapsulate(shared: &mut SharedSecret, ciphertext: &Ciphertext, secret: &SecretKey) {
    *shared = mlkem768::decapsulate(&secret.into(), &ciphertext.into());
}
