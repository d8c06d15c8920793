#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| moriio_proxy::properties::framing(input.1, input.0.into()));
