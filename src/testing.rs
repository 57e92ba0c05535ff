//! Helpers shared by unit tests.

use proptest::test_runner::{Config, RngSeed};

/// Property tests use a fixed seed so that a failure repeats. `PROPTEST_RNG_SEED` tries another.
pub fn seeded(cases: u32) -> Config {
    let defaults = Config::default();
    let rng_seed = if defaults.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { defaults.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..defaults }
}

/// Compares a checked-in file with what the code generates. With `GENERATE=1`, rewrites it first.
pub fn assert_generated(path: &str, expected: &str) {
    let file = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("GENERATE").is_some() {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, expected).unwrap();
    }
    let actual = std::fs::read_to_string(&file).unwrap_or_default();
    assert!(actual == expected, "{path} is stale. If the change is intended, run `make generate`.");
}
