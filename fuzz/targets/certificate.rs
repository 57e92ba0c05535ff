#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fleet_agent_operator::parser_checks::certificate(input));
