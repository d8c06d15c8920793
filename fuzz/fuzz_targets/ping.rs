#![no_main]

libfuzzer_sys::fuzz_target!(|payload: &[u8]| moriio_proxy::properties::ping(payload));
