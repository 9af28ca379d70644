//! A cdylib with the standard library: stack probes, trait objects, the heap and a caught panic.

/// `std::hint::black_box` is newer than Debian 12's compiler.
fn black_box<T>(value: T) -> T {
    unsafe { std::arch::asm!("/* {0} */", in(reg) &value) };
    value
}

const SECRET: u64 = 0x5ec2e7d1c0def00d;

#[inline(never)]
fn leak<const WORDS: usize>() {
    black_box(&mut [SECRET; WORDS]);
}

#[repr(C)]
pub struct Halves(u64, u64);

#[no_mangle]
pub extern "C" fn rust_mix(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, g: u64, h: u64) -> u64 {
    leak::<32>();
    a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h
}

#[no_mangle]
pub extern "C" fn rust_multiply(a: u64, b: u64) -> Halves {
    leak::<32>();
    let product = u128::from(a) * u128::from(b);
    Halves(product as u64, (product >> 64) as u64)
}

#[no_mangle]
pub extern "C" fn rust_large_frame(a: u64) -> u64 {
    leak::<8000>();
    a + 1
}

fn descend(levels: u64) -> u64 {
    // Deep enough that the frames of the allocator, called next, do not overwrite it all.
    leak::<256>();
    let next: Box<dyn Fn() -> u64> = Box::new(move || if levels == 0 { 0 } else { descend(levels - 1) });
    black_box(&next)() + levels
}

#[no_mangle]
pub extern "C" fn rust_dynamic(levels: u64) -> u64 {
    descend(levels)
}

#[no_mangle]
pub extern "C" fn rust_catches_panic(index: u64) -> u64 {
    leak::<2000>();
    std::panic::set_hook(Box::new(|_| {}));
    std::panic::catch_unwind(|| black_box([1, 2, 3])[index as usize]).unwrap_or(99)
}
