#![no_main]

libfuzzer_sys::fuzz_target!(|body: &[u8]| moriio_proxy::properties::splice(body));
