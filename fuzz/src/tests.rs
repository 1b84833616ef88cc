//! The fuzzer finds each kind of fault that is planted for it.

use std::hint::black_box;
use std::process::Command;
use std::thread;

use super::*;

/// Fuzzes a format of a length and then that many bytes.
fn fuzz(body: impl Fn(usize, &[u8]) -> Option<()>) {
    Fuzzer::new("the parser", [b"\x03\0\0abc"]).run(|input| {
        let (&[low, middle, high], rest) = input.split_first_chunk().ok_or("no length")?;
        body(u32::from_le_bytes([low, middle, high, 0]) as usize, rest).ok_or("cut short")
    });
}

#[test]
#[should_panic = "the parser panics on b\""]
fn a_panic_is_found() {
    fuzz(|length, rest| rest[..length].first().map(drop));
}

#[test]
#[should_panic = "the parser allocates"]
fn an_allocation_by_an_unchecked_length_is_found() {
    fuzz(|length, rest| {
        black_box(Vec::<u8>::with_capacity(length));
        rest.get(..length).map(drop)
    });
}

#[test]
#[should_panic = "the parser refused every mutant"]
fn a_check_that_no_mutant_passes_is_found() {
    fuzz(|length, rest| (length == 3 && rest == b"abc").then_some(()));
}

#[test]
fn a_hang_is_found() {
    const IS_CHILD: &str = "FUZZ_HANG";
    if env::var_os(IS_CHILD).is_some() {
        let fuzzer = Fuzzer::new("the parser", [b"abc"]);
        return Fuzzer { patience: Duration::from_millis(100), ..fuzzer }.run(|input| {
            if input == b"abc" {
                return Ok::<_, &str>(());
            }
            loop {
                thread::park();
            }
        });
    }
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.arg("a_hang_is_found").env(IS_CHILD, "1").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("the parser hangs on b\""));
}
