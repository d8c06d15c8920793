#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| moriio_proxy::properties::address(text));
