#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| fleet_agent_operator::parser_checks::release(input));
