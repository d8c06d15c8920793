#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| moriio_proxy::properties::hints(input));
